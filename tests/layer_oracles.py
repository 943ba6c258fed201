"""What the networks' oracles share, in plain float64 torch. Of a model they read its `state_dict`, and nothing else.

Rows are those of a whole batch, since a norm in training takes its statistics over all clouds. `batch` [N] holds
the cloud of each row. A `pyramid` is a `VoxelPyramid` or a `PointPyramid`, and its levels are counted from the finest.
"""

import torch
import torch.nn.functional as F

from tests.oracles import close, exact, same_gradients


class Weights:
    """A model's state by name: `(weights / "layers" / 0)["bias"]` is its `layers.0.bias`."""

    def __init__(self, state, training, prefix=""):
        self.state, self.training, self.prefix = state, training, prefix

    @classmethod
    def of(cls, model):
        """A copy, so that an oracle's norms update statistics of their own."""
        state = {name: value.to("cpu", torch.float64, copy=True) for name, value in model.state_dict().items()}
        for name, _ in model.named_parameters():
            state[name].requires_grad_()
        return cls(state, model.training)

    def __truediv__(self, name):
        return Weights(self.state, self.training, f"{self.prefix}{name}.")

    def __getitem__(self, name):
        return self.state[self.prefix + name]


def same_as_oracle(module, *args, **options):
    """Tried again with slightly other weights, since a ReLU whose input rounds across zero changes the gradients."""
    try:
        _same_as_oracle(module, *args, **options)
    except AssertionError:
        with torch.no_grad():
            for weight in module.parameters():
                weight.mul_(1 + 0.01 * torch.randn_like(weight))
        _same_as_oracle(module, *args, **options)


def _same_as_oracle(model, run, oracle, tolerance, inputs=()):
    """`run()` and `oracle(weights, *inputs)` agree on the output, every gradient and the norms' running statistics."""
    weights, exact_inputs = Weights.of(model), exact(*inputs)
    expected = oracle(weights, *exact_inputs)
    ours = dict(model.named_parameters())
    theirs = [weights[name] for name in ours]
    same_gradients(run(), [*ours.values(), *inputs], expected, [*theirs, *exact_inputs], tolerance)
    for name, value in model.state_dict().items():
        if name.endswith(("running_mean", "running_var")):
            close(value, weights[name], tolerance, name)


def read_points(points):
    """The coordinates of each cloud from its lowest corner, the features, and the cloud of each row."""
    sizes = points.offset.cpu().diff(prepend=torch.tensor([0]))
    clouds = points.coord.double().cpu().split(sizes.tolist())
    clouds = [cloud - cloud.amin(0) if len(cloud) else cloud for cloud in clouds]
    return clouds, points.feat.double().cpu(), torch.repeat_interleave(sizes)


def group_mean(x, group):
    """A row for each group up to the last, with zeros for an empty one."""
    members = F.one_hot(group).T.double()
    return members @ x / members.sum(1, keepdim=True).clamp(min=1)


def group_max(x, group, count):
    """A row for each group, with zeros for an empty one."""
    parts = [x[group == number] for number in range(count)]
    return torch.stack([part.amax(0) if len(part) else part.sum(0) for part in parts])


def linear(w, x):
    return x @ w["weight"].T + w["bias"]


def norm(w, x):
    return F.batch_norm(x, w["running_mean"], w["running_var"], w["weight"], w["bias"], w.training)


def linear_norm(w, x):
    return norm(w / "norm", x @ w["op.weight"].T)


def linear_block(w, x):
    return linear_norm(w, x).relu()


def mlp(w, x, layers):
    for number in range(layers):
        x = linear_block(w / number, x)
    return x


def classifier(w, x, hidden_layers):
    """It has no dropout, so a model in training must have none either."""
    return linear(w / "linear", mlp(w / "hidden", x, hidden_layers))


def feature_selection(w, point, voxel, batch):
    """FSM, from the paper of PVC."""
    guide = linear(w / "squeeze", group_mean(point + voxel, batch)).relu()  # eq. 5-6
    share = linear(w / "select", guide).unflatten(1, (2, -1)).softmax(1)[batch]  # eq. 7-8
    return share[:, 0] * point + share[:, 1] * voxel  # eq. 9


def selection_unit(w, joint, batch):
    """From the paper of APCF-Net."""
    gate = linear(w / "excite", linear(w / "squeeze", group_mean(joint, batch)).relu()).sigmoid()  # eq. 2-3
    return linear_block(w / "mix", gate[batch] * joint) + joint  # eq. 4


def context_fusion(
    w, feats, pyramid, stacks=1, lowest=True, highest=True, top_down=True, bottom_up=True, selection=True
):
    """APCF, with the switches of its paper's tables IV and V."""
    feats, first, last = list(feats), 0 if lowest else 1, len(feats) - (1 if highest else 2)
    descent = [(level, level - 1) for level in range(last, first, -1)] if top_down else []
    ascent = [(level, level + 1) for level in range(first, last)] if bottom_up else []
    for number, (source, target) in enumerate((descent + ascent) * stacks):
        step = w / "steps" / number
        if source > target:
            carried = pyramid.upsample(step / "carry", linear_block(step / "narrow", feats[source]), source)
        else:
            carried = pyramid.downsample(step / "carry", feats[source], source)
        joint = torch.cat([feats[target], carried], 1)  # eq. 1
        if selection:
            joint = selection_unit(step / "select", joint, pyramid.batch(target))
        feats[target] = linear_block(step / "restore", joint)
    return feats


def segmentation_head(w, feats, pyramid):
    """APCF's fig. 2b as it is drawn: every level is brought to the finest, and only then joined."""
    columns = []
    for level, feat in enumerate(feats):
        feat = linear_block(w / "rescale" / level, feat) if level else feat
        for coarse in range(level, 0, -1):
            feat = pyramid.spread(feat, coarse)
        columns.append(feat)
    return linear_block(w / "fuse", torch.cat(columns, 1))


def classification_head(feats, pyramid, clouds):
    """APCF's fig. 2a."""
    return torch.cat([group_max(feats[level], pyramid.batch(level), clouds) for level in (-2, -1)], 1)
