"""Plain float64 definitions to test against. They share no code with the package."""

import itertools

import torch
import torch.nn.functional as F

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def close(actual, expected, tolerance=None, name=""):
    """The largest error is within `tolerance` of the largest expected value."""
    tolerance = tolerance or TOLERANCE[actual.dtype]
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape, name
    if expected.numel():
        assert (actual - expected).abs().max() <= tolerance * max(expected.abs().max(), 1e-3), name


def same_gradients(actual, inputs, expected, exact_inputs, tolerance=None):
    """The outputs agree, and so do the gradients of a random weighting of them."""
    tolerance = tolerance or max(TOLERANCE[x.dtype] for x in (actual, *inputs))
    close(actual, expected, tolerance, "output")
    weighting = torch.randn(expected.shape).to(actual.dtype)
    ours = torch.autograd.grad(actual, inputs, weighting.to(actual.device))
    theirs = torch.autograd.grad(expected, exact_inputs, weighting.double())
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        close(a, b, tolerance, f"gradient {number}")


def exact(*tensors):
    return [tensor.detach().double().cpu().contiguous().requires_grad_() for tensor in tensors]


def random_coords(count, side, clouds=2, low=0):
    """Distinct sites in random order."""
    cells = torch.randperm(clouds * side**3)[:count]
    coords = torch.stack(torch.unravel_index(cells, (clouds, side, side, side)), 1)
    return (coords + torch.tensor([0, low, low, low])).int()


def triple(value):
    return (value,) * 3 if isinstance(value, int) else tuple(value)


def output_sites(coords, kernel, stride, padding, dilation, rule):
    kernel, stride, padding, dilation = map(triple, (kernel, stride, padding, dilation))
    found = set()
    for batch, *site in coords.tolist():
        if rule == "floor":
            axes = [[c // s] for c, s in zip(site, stride, strict=True)]
        else:
            axes = [
                [(c + p - i * d) // s for i in range(k) if (c + p - i * d) % s == 0]
                for c, k, s, p, d in zip(site, kernel, stride, padding, dilation, strict=True)
            ]
        found.update(itertools.product([batch], *axes))
    return torch.tensor(sorted(found), dtype=torch.int64).view(-1, 4)


class Lattice:
    """Dense boxes around fine and coarse sites, lined up so that torch's own dense ops can run between them."""

    def __init__(self, fine, coarse, stride, margin=None):
        fine, coarse, stride = fine.long().cpu(), coarse.long().cpu(), torch.tensor(triple(stride))
        both = torch.cat([fine[:, 1:] // stride, coarse[:, 1:]])
        margin = 6 // stride + 1 if margin is None else margin
        low = both.amin(0) - margin
        size = both.amax(0) + margin + 1 - low
        clouds = int(torch.cat([fine, coarse])[:, 0].max()) + 1
        self.where = {
            "fine": (fine[:, 0], *(fine[:, 1:] - low * stride).T),
            "coarse": (coarse[:, 0], *(coarse[:, 1:] - low).T),
        }
        self.shape = {"fine": (clouds, *(size * stride).tolist()), "coarse": (clouds, *size.tolist())}

    def fill(self, side, feat, empty=0.0):
        return feat.new_full((*self.shape[side], feat.shape[1]), empty).index_put(self.where[side], feat).movedim(-1, 1)

    def read(self, side, dense):
        return dense.movedim(1, -1)[self.where[side]]


def dense_conv(feat, fine, coarse, weight, bias=None, stride=1, padding=0, dilation=1):
    lattice = Lattice(fine, coarse, stride)
    return lattice.read("coarse", F.conv3d(lattice.fill("fine", feat), weight, bias, stride, padding, dilation))


def dense_conv_transpose(feat, coarse, fine, weight, bias=None, stride=1, padding=0, dilation=1):
    lattice = Lattice(fine, coarse, stride)
    dense = F.conv_transpose3d(lattice.fill("coarse", feat), weight, bias, stride, padding, dilation=dilation)
    return lattice.read("fine", dense)


def unsettle(model):
    """Gives norms and attention values as after training, where their initial ones would hide a mistake."""
    with torch.no_grad():
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith(("gamma", "norm.weight", "running_var")):
                value.uniform_(0.5, 1.5)
            elif name.endswith(("norm.bias", "running_mean")):
                value.uniform_(-0.3, 0.3)
    return model


def random_points(sizes, channels=3, device="cpu"):
    """Clouds of these sizes, each with its own place and proportions."""
    import sparsefuse as sf

    coord = torch.cat([torch.rand(size, 3) * (1 + 3 * torch.rand(3)) + 10 * torch.randn(3) for size in sizes])
    return sf.Points(coord, torch.randn(len(coord), channels), torch.tensor(sizes).cumsum(0)).to(device)


def in_type(points, dtype):
    return type(points)(points.coord.to(dtype), points.feat.to(dtype), points.offset)
