"""The ops that move features: outputs and every gradient, in each of their forms."""

import pytest
import torch
import torch.nn.functional as F

from sparsefuse import ops
from tests.oracles import close, exact, same_gradients

SIZES = [150, 0, 1, 37]


def clouds(device, sizes=SIZES):
    return ops.Segments.from_offset(torch.tensor(sizes, device=device).cumsum(0), sum(sizes))


def leaves(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def voxel_rows(device):
    """Each cloud has three voxels of its own, and the last two of 14 are padding."""
    return clouds(device).batch * 3 + torch.randint(3, (sum(SIZES),), device=device)


@pytest.mark.parametrize("gathered", [False, True])
def test_segment_mean(path, dtype, gathered):
    rows = voxel_rows(path) if gathered else None
    (x,) = leaves(path, dtype, (14 if gathered else 188, 21))
    (y,) = exact(x)
    expected = torch.stack(
        [part.sum(0) / max(1, len(part)) for part in (y[rows.cpu()] if gathered else y).split(SIZES)]
    )
    same_gradients(ops.segment_mean(x, clouds(path), rows), [x], expected, [y])


@pytest.mark.parametrize("gathered", [False, True])
def test_segment_mix(path, dtype, gathered):
    rows = voxel_rows(path) if gathered else None
    inputs = leaves(path, dtype, (188, 21), (14 if gathered else 188, 21), (4, 21))
    a, b, share = theirs = exact(*inputs)
    share = share.sigmoid()[clouds("cpu").batch]
    expected = share * a + (1 - share) * (b[rows.cpu()] if gathered else b)
    same_gradients(ops.segment_mix(*inputs, clouds(path), rows), inputs, expected, theirs)


def test_segments_wider_and_longer_than_one_tile(path):
    a, b, share = inputs = leaves(path, torch.float32, (8300, 130), (8300, 130), (1, 130))
    whole = clouds(path, [8300])
    x, y, weight = theirs = exact(*inputs)
    out = ops.segment_mean(ops.segment_mix(a, b, share, whole), whole)
    same_gradients(out, inputs, torch.lerp(y, x, weight.sigmoid()).mean(0, keepdim=True), theirs)


@pytest.mark.parametrize("widths", [(70,), (9, 20)], ids=str)
def test_segment_gram(path, dtype, widths):
    inputs = leaves(path, dtype, *((188, width) for width in widths))
    theirs = exact(*inputs)
    pairs = zip(theirs[0].split(SIZES), theirs[-1].split(SIZES), strict=True)
    out = ops.segment_gram(inputs[0], inputs[1] if len(inputs) == 2 else None, clouds(path))
    assert out.dtype == torch.float32
    same_gradients(out, inputs, torch.stack([x.T @ y / max(1, len(x)) for x, y in pairs]), theirs)


def test_segment_linear(path, dtype):
    inputs = leaves(path, dtype, (188, 70), (4, 13, 70))
    x, weight = theirs = exact(*inputs)
    expected = torch.cat([part @ own.T for part, own in zip(x.split(SIZES), weight, strict=True)])
    same_gradients(ops.segment_linear(*inputs, clouds(path)), inputs, expected, theirs)


def test_a_million_halves_are_summed_in_float32(device):
    x, whole = torch.full((10**6, 1), 300.0, dtype=torch.float16, device=device), clouds(device, [10**6])
    close(ops.segment_mean(x, whole), torch.tensor([[300.0]]), 1e-2)
    close(ops.segment_gram(x, None, whole), torch.tensor([[[90_000.0]]]), 1e-2)
    close(ops.scatter(x, whole.batch, 1), torch.tensor([[300.0]]), 2e-2)


@pytest.mark.parametrize(("channels", "k"), [(3, 32), (70, 5)])
def test_attentive_aggregate(path, dtype, channels, k):
    inputs = leaves(path, dtype, (40, channels), (40, channels), (channels, 3))
    coord, centres, near = torch.rand(40, 3), torch.rand(9, 3), torch.randint(40, (9, k))
    near[1, 2:], near[8] = -1, -1
    feat, score, position = theirs = exact(*inputs)
    attention = (score[near] + (coord[near] - centres[:, None]).double() @ position.T).relu() * (near >= 0)[..., None]
    expected = (attention * feat[near]).sum(1) / (near >= 0).sum(1, keepdim=True).clamp(min=1)
    out = ops.attentive_aggregate(*inputs, coord.to(path), centres.to(path), near.int().to(path))
    same_gradients(out, inputs, expected, theirs)


@pytest.mark.parametrize(
    ("dtype", "real", "added", "relu"),
    [
        (torch.float32, 300, False, True),
        (torch.float16, 140, False, True),
        (torch.float32, 140, True, True),
        (torch.float32, 300, False, False),
    ],
)
def test_batch_norm_counts_real_rows_only(path, dtype, real, added, relu):
    ours, theirs = torch.nn.BatchNorm1d(11).to(path), torch.nn.BatchNorm1d(11).double()
    with torch.no_grad():
        theirs.weight.copy_(ours.weight.normal_())
        theirs.bias.copy_(ours.bias.normal_())
    inputs = leaves(path, dtype, *[(300, 11)] * (1 + added))
    inputs[0].data += 30
    x, *residual = exact(*inputs)
    expected = theirs(x[:real]) + sum(term[:real] for term in residual)
    expected = F.pad(expected.relu() if relu else expected, (0, 0, 0, 300 - real))
    num_valid = None if real == 300 else torch.tensor([real], dtype=torch.int32, device=path)

    out = ops.batch_norm(inputs[0], ours, num_valid, inputs[1] if added else None, relu)

    same_gradients(out, [*inputs, *ours.parameters()], expected, [x, *residual, *theirs.parameters()])
    close(ours.running_mean, theirs.running_mean)
    close(ours.running_var, theirs.running_var)


def test_batch_norm_without_a_momentum_averages_all_batches(path):
    ours, theirs = (torch.nn.BatchNorm1d(5, momentum=None).to(path) for _ in range(2))
    for shift in range(3):
        x = torch.randn(40, 5, device=path) + shift
        close(ops.batch_norm(x, ours, relu=False), theirs(x))
    for own, expected in zip(ours.buffers(), theirs.buffers(), strict=True):
        close(own.float(), expected.float())


def test_batch_norm_of_one_row_is_the_bias(path):
    norm = torch.nn.BatchNorm1d(3).to(path)
    torch.nn.init.constant_(norm.bias, 0.5)
    close(ops.batch_norm(torch.randn(1, 3, device=path), norm), torch.full((1, 3), 0.5))
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0, 0], [1, 1, 1])


@pytest.mark.parametrize("rows", [5, 3000])
@pytest.mark.parametrize("widths", [(100,), (70, 3, 90)], ids=str)
def test_linear(device, two_threads, rows, widths):
    *parts, weight, bias = inputs = leaves(device, torch.float32, *((rows, w) for w in widths), (60, sum(widths)), 60)
    *xs, w, b = theirs = exact(*inputs)
    same_gradients(ops.linear(parts, weight, bias), inputs, F.linear(torch.cat(xs, 1), w, b), theirs)
    with torch.no_grad():
        close(ops.linear(parts, weight, bias, relu=True), F.linear(torch.cat(xs, 1), w, b).relu())
