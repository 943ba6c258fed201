"""The CPU kernels on sizes that cross their tiles, panels and blocks, and on arguments that do not fit."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse import ops
from sparsefuse.ops.keys import sort_keys
from sparsefuse.ops.muon import muon_step
from tests.conftest import poison_fresh_buffers
from tests.oracles import close, dense_conv, exact, random_coords, random_points, same_gradients

pytestmark = pytest.mark.usefixtures("two_threads")
types = st.sampled_from([torch.float32, torch.bfloat16])
widths = st.integers(1, 100) | st.sampled_from([128, 193, 257, 300])


@pytest.fixture(autouse=True)
def _poisoned(monkeypatch):
    poison_fresh_buffers(monkeypatch)


def leaves(dtype, *shapes):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@given(dtype=types, rows=st.sampled_from([0, 1, 7, 49, 257, 2100]), c=widths, d=widths)
def test_a_linear_layer_of_any_width(dtype, rows, c, d):
    inputs = leaves(dtype, (rows, c), (d, c), (d,))
    theirs = exact(*inputs)
    same_gradients(ops.linear(*inputs), inputs, F.linear(*theirs), theirs)


@given(dtype=types, voxels=st.sampled_from([1, 5, 257, 1500]), c=widths, d=widths, apart=st.sampled_from([0, 10**6]))
def test_a_convolution_of_any_width(dtype, voxels, c, d, apart):
    """Clouds that lie far apart are searched for among sorted keys, and others are looked up."""
    coords, layer = random_coords(voxels, 10), sf.nn.SubmanifoldConv3d(c, d, (3, 1, 3), bias=True).to(dtype)
    feat, residual = leaves(dtype, (voxels, c), (voxels, d))
    moved = coords + coords[:, :1] * torch.tensor([0, apart, 0, 0], dtype=torch.int32)
    inputs = [feat, layer.weight, layer.bias, residual]
    x, weight, bias, added = theirs = exact(*inputs)
    expected = dense_conv(x, coords, coords, weight, bias, padding=(1, 0, 1)) + added
    same_gradients(layer(sf.SparseTensor(feat, moved), residual=residual).feat, inputs, expected, theirs)


@settings(max_examples=150)
@given(
    dtype=types,
    sizes=st.tuples(*[st.sampled_from([1, 3, 18, 35])] * 3),
    order=st.permutations(range(3)),
    step=st.integers(1, 2),
)
def test_weights_in_any_layout(dtype, sizes, order, step):
    (k, _, c), stored = sizes, torch.randn([sizes[axis] for axis in order] + [step])[..., 0]
    inputs = [*leaves(dtype, (9, c)), stored.movedim((0, 1, 2), tuple(order)).requires_grad_()]
    table = ops.NeighborTable(torch.stack([torch.randperm(9) for _ in range(k)], 1).int())
    x, weight = theirs = exact(*inputs)
    out = ops.gather_conv(*inputs, table, lambda: table.reversed(9), ops.Epilogue())
    same_gradients(out, inputs, torch.einsum("vkc,kdc->vd", x[table.rows], weight), theirs)


@given(
    window=st.tuples(*[st.tuples(*[st.integers(low, high)] * 3) for low, high in ((1, 3), (1, 3), (0, 2), (1, 3))]),
    height=st.sampled_from([1, 2, 3, 5, 9]),
    apart=st.sampled_from([0, 10**5]),
    is_sorted=st.booleans(),
)
def test_tables_against_a_dictionary(window, height, apart, is_sorted):
    window = ops.Window.of((*window[0][:2], height), *window[1:])
    fine, coarse = random_coords(700, 9, low=-3), random_coords(300, 12, clouds=3, low=-4)
    fine[0, 1] += apart
    fine, coarse = (cells.unique(dim=0) if is_sorted else cells for cells in (fine, coarse))
    rows = {tuple(site): row for row, site in enumerate(fine.tolist())}
    offsets = torch.cartesian_prod(*map(torch.arange, window.kernel)) * torch.tensor(window.dilation)
    places = (coarse[:, 1:] * torch.tensor(window.stride) - torch.tensor(window.padding))[:, None] + offsets
    pairs = zip(coarse[:, 0].tolist(), places.tolist(), strict=True)
    expected = [[rows.get((batch, *place), -1) for place in own] for batch, own in pairs]
    assert sf.structures.Sites(fine).find(sf.structures.Sites(coarse), window).tolist() == expected


@given(size=st.integers(0, 3000), bits=st.integers(0, 62), is_sorted=st.booleans())
def test_the_sort_is_stable(size, bits, is_sorted):
    keys = torch.randint(1 << bits, (size,))
    keys = keys.sort().values if is_sorted else keys
    ordered, rows = sort_keys(keys, bits)
    assert rows.tolist() == sorted(range(size), key=keys.tolist().__getitem__)
    assert torch.equal(ordered, keys[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("added", [False, True])
def test_a_frozen_norm(dtype, added):
    ours = torch.nn.BatchNorm1d(37).eval()
    for tensor in (ours.weight, ours.bias, ours.running_mean, ours.running_var):
        tensor.data.uniform_(0.5, 2)
    theirs = torch.nn.BatchNorm1d(37).double().eval()
    theirs.load_state_dict(ours.state_dict())
    inputs = leaves(dtype, *[(4000, 37)] * (1 + added))
    x, *residual = exact(*inputs)
    out = ops.batch_norm(inputs[0], ours, residual=inputs[1] if added else None)
    expected = (theirs(x) + sum(residual)).relu()
    same_gradients(out, [*inputs, *ours.parameters()], expected, [x, *residual, *theirs.parameters()])


def test_second_derivatives_are_right_or_refused():
    coords, rows, inputs = (
        random_coords(50, 4),
        torch.arange(50) % 7,
        leaves(torch.float32, (50, 3), (27, 4, 3), (5, 4)),
    )
    table = ops.NeighborTable(sf.structures.Sites(coords).find(sf.structures.Sites(coords), ops.Window.of(3)))

    def penalty(x, kernel, weight, convolve, linear, scatter):
        out = scatter(linear(convolve(x, kernel).tanh(), weight)).square().sum()
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(out, [x, kernel], create_graph=True)])

    ours = penalty(
        *inputs,
        lambda x, kernel: ops.gather_conv(x, kernel, table, None, ops.Epilogue()),
        ops.linear,
        lambda x: ops.scatter(x, rows, 7, "max"),
    )
    expected = penalty(
        *(theirs := exact(*inputs)),
        lambda x, kernel: torch.einsum("vkc,kdc->vd", F.pad(x, (0, 0, 0, 1))[table.rows], kernel),
        F.linear,
        lambda x: torch.stack([x[rows == row].amax(0) for row in range(7)]),
    )
    same_gradients(ours, inputs, expected, theirs)
    with pytest.raises(sf.InputError, match="batch_norm has no second derivative"):
        torch.autograd.grad(ops.batch_norm(inputs[0], torch.nn.BatchNorm1d(3)).sum(), inputs[0], create_graph=True)


def test_muons_step_on_weights_of_many_shapes():
    shapes = [(16, 16), (40, 23, 3, 3, 3), (450, 37), (37, 450), (200, 210), (16, 16)]
    ours = [[torch.randn(shape) for shape in shapes] for _ in range(3)]
    ours[0][3] = ours[0][3].T.contiguous().T
    theirs = [[tensor.double() for tensor in part] for part in ours]
    for tensors in (ours, theirs):
        muon_step(*tensors, 0.9, 0.8, 1.0)
    for actual, expected in zip(sum(ours, []), sum(theirs, []), strict=True):  # noqa: RUF017
        close(actual, expected, 2e-3)


def test_other_shapes_and_types_go_to_torch():
    inputs = leaves(torch.float32, (6, 2, 3), (4, 3))
    x, weight = theirs = exact(*inputs)
    rows = torch.tensor([5, 0, 5])
    same_gradients(ops.linear(ops.gather(inputs[0], rows), inputs[1]), inputs, F.linear(x[rows], weight), theirs)
    assert ops.scatter(torch.tensor([[1], [2], [3]]), rows, 6, "sum")[:, 0].tolist() == [2, 0, 0, 0, 0, 4]


def test_bfloat16_is_rounded_as_torch_rounds_it():
    special = torch.tensor([float("nan"), float("inf"), -float("inf"), 3.4e38, 1.00390625, 1.01171875, 0.0])
    values = torch.cat([special, torch.randn(500)])
    out = ops.linear(torch.zeros(1, 2, dtype=torch.bfloat16), torch.zeros(len(values), 2), values)
    torch.testing.assert_close(out[0], values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_nan_shows():
    x, clouds = torch.ones(40, 3), ops.Segments.from_offset(torch.tensor([20, 40]), 40)
    x[25, 1] = torch.nan
    expected = [[False] * 3, [False, True, False]]
    assert ops.segment_max(x, clouds).isnan().tolist() == expected
    assert ops.scatter(x, clouds.batch, 2, "max").isnan().tolist() == expected
    assert ops.linear(x, torch.ones(2, 3), relu=True).isnan().any(1).nonzero().tolist() == [[25]]


@given(sizes=st.lists(st.sampled_from([0, 1, 33, 600, 5000]), min_size=1, max_size=3), side=st.sampled_from([4, 1000]))
def test_farthest_points_on_a_lattice_full_of_ties(sizes, side):
    coord, offset = torch.randint(side, (sum(sizes), 3)).float(), torch.tensor(sizes).cumsum(0)
    clouds = ops.Segments.from_offset(offset, len(coord))
    assert torch.equal(ops.farthest_points(coord, clouds, 80), ops.farthest_points(coord.double(), clouds, 80))


@given(
    sizes=st.lists(st.sampled_from([0, 1, 33, 2000]), min_size=1, max_size=3), variance=st.sampled_from([1e-5, 0.01, 9])
)
def test_density_over_many_buckets(sizes, variance):
    coord, offset = torch.randint(64, (sum(sizes), 3)) / 64, torch.tensor(sizes).cumsum(0)
    squared = [(cloud[:, None] - cloud).square().sum(2) for cloud in coord.double().split(sizes)]
    expected = torch.cat([((-own / (2 * variance)).exp() * (own < 0.2**2)).sum(1) for own in squared])
    search = ops.NeighborSearch(coord, ops.Segments.from_offset(offset, len(coord)))
    close(search.density(0.2, variance), expected, 2e-6)


def test_a_clouds_products_do_not_depend_on_its_batch_mates():
    points = random_points([3000, 40_000], 24)
    alone = ops.Segments.from_offset(points.offset[:1], 3000)
    for op in (lambda x, clouds: ops.segment_gram(x, None, clouds), ops.segment_mean):
        assert torch.equal(op(points.feat, points.clouds)[0], op(points.feat[:3000], alone)[0])
    close(ops.segment_mean(points.feat, points.clouds)[1], points.feat[3000:].double().mean(0))


X, ROWS, CLOUDS = torch.ones(4, 3), torch.tensor([0, 1, 2, 4]), ops.Segments.from_offset(torch.tensor([4]), 4)
TABLE = ops.NeighborTable(ROWS.int()[:, None])
MISFITS = {
    "a row past the groups": lambda: ops.scatter(X, ROWS, 4),
    "a negative row": lambda: ops.scatter(X, -ROWS, 4),
    "too few rows": lambda: ops.scatter(X, ROWS[:2], 4),
    "a table past the features": lambda: ops.gather_conv(X, torch.ones(1, 2, 3), TABLE, None, ops.Epilogue()),
    "a table of other offsets": lambda: ops.gather_conv(X, torch.ones(2, 2, 3), TABLE, None, ops.Epilogue()),
    "another width": lambda: ops.linear(X, torch.ones(2, 5)),
    "a short bias": lambda: ops.linear(X, torch.ones(2, 3), torch.ones(1)),
    "longer clouds": lambda: ops.segment_mean(X[:2], CLOUDS),
    "longer clouds for a product": lambda: ops.segment_gram(X[:2], None, CLOUDS),
    "longer clouds to sample": lambda: ops.farthest_points(X[:2], CLOUDS, 2),
    "longer clouds to bound": lambda: ops.cloud_corners(X[:2], CLOUDS),
    "a voxel past the features": lambda: ops.segment_mix(X, X, X[:1], CLOUDS, ROWS),
    "a neighbour past the features": lambda: ops.interpolate(X, TABLE.rows, X[:, :1]),
    "a norm of another width": lambda: ops.batch_norm(X, torch.nn.BatchNorm1d(2)),
}


@pytest.mark.parametrize("name", MISFITS)
def test_what_does_not_fit_is_an_error_and_not_a_stray_read(name):
    with pytest.raises(sf.InputError):
        MISFITS[name]()
