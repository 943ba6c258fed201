from copy import deepcopy

import pytest
import torch

import sparsefuse as sf
from sparsefuse.nn import APCF, PointLadder, PyramidClassificationHead, PyramidSegmentationHead, SparseLadder
from sparsefuse.structures import PointTensor
from tests import point_oracles as oracle
from tests.oracles import close, exact, output_sites, random_coords, random_points, same_gradients, unsettle

WIDTHS = [5, 8, 6, 7]
DOWN, UP = [(3, 2), (2, 1), (1, 0)], [(0, 1), (1, 2), (2, 3)]
SWITCHES = {
    "full": ({}, DOWN + UP),
    "no lowest": ({"lowest": False}, DOWN[:2] + UP[1:]),
    "no highest": ({"highest": False}, DOWN[1:] + UP[:2]),
    "no communication": ({"top_down": False, "bottom_up": False}, []),
    "no top-down": ({"top_down": False}, UP),
    "no bottom-up": ({"bottom_up": False}, DOWN),
    "no selection": ({"selection": False}, DOWN + UP),
    "two stacks": ({"stacks": 2}, (DOWN + UP) * 2),
}


def voxel_pyramid(device="cpu", count=300):
    """Two clouds, with every level's rows shuffled."""
    sites = [random_coords(count, 12, low=-5).long()]
    for _ in WIDTHS[1:]:
        sites.append(output_sites(sites[-1], 2, 2, 0, 1, "floor"))
    sites = [coords[torch.randperm(len(coords))] for coords in sites]
    feats = [torch.randn(len(coords), width, device=device) for coords, width in zip(sites, WIDTHS, strict=True)]
    return [
        sf.SparseTensor(feat.requires_grad_(), coords.to(device)) for feat, coords in zip(feats, sites, strict=True)
    ]


def point_pyramid():
    sets = [PointTensor.from_points(random_points([60, 9])).sites]
    for count in (20, 8, 3):
        sets.append(sets[-1].sampled(count))
    return [PointTensor(torch.randn(len(s.coord), w, requires_grad=True), s) for s, w in zip(sets, WIDTHS, strict=True)]


def by_cloud(pyramid, compute):
    """Runs `compute(feats, sites)` on each cloud alone. Returns its levels in the pyramid's order, and their inputs."""
    feats = exact(*(level.feat for level in pyramid))
    on_voxels = isinstance(pyramid[0], sf.SparseTensor)
    sites = [level.coords.cpu() if on_voxels else level.sites.coord.double() for level in pyramid]
    offset_to_batch = [
        own[:, 0] if on_voxels else level.clouds.batch for own, level in zip(sites, pyramid, strict=True)
    ]
    results = [
        compute(*([x[o == b] for x, o in zip(part, offset_to_batch, strict=True)] for part in (feats, sites)))
        for b in (0, 1)
    ]
    places = [batch.argsort(stable=True).argsort() for batch in offset_to_batch]
    return [torch.cat(parts)[rows] for parts, rows in zip(zip(*results, strict=True), places, strict=False)], feats


def check(module, pyramid, carry, order):
    wide = deepcopy(module).double().cpu()
    expected, feats = by_cloud(pyramid, lambda feats, sites: oracle.apcf(wide, feats, sites, carry, order))
    ours = torch.cat([level.feat.flatten() for level in module(pyramid)])
    inputs = [*(level.feat for level in pyramid), *module.parameters()]
    same_gradients(ours, inputs, torch.cat([x.flatten() for x in expected]), [*feats, *wide.parameters()], 1e-3)


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.parametrize("kind", ["voxels", "points"])
def test_every_switch_on_both_kinds_of_pyramid(kind, name):
    options, order = SWITCHES[name]
    ladder = None if kind == "voxels" else PointLadder([0.5, 1, 2], [6, 6, 4], 5, filters=4)
    module = unsettle(APCF(WIDTHS, ladder, **options)).eval()
    assert any(isinstance(part, sf.nn.SelectionUnit) for part in module.modules()) == bool(
        order and name != "no selection"
    )
    if kind == "voxels":
        check(module, voxel_pyramid(), oracle.carry_voxels, order)
    else:
        check(module, point_pyramid(), oracle.carry_points, order)


def test_on_every_engine(engine, device):
    module = unsettle(APCF(WIDTHS, SparseLadder(engine=engine))).eval().to(device)
    check(module, voxel_pyramid(device), oracle.carry_voxels, DOWN + UP)


def test_as_kernels(kernels):
    check(unsettle(APCF(WIDTHS)).eval().to(kernels), voxel_pyramid(kernels, 40), oracle.carry_voxels, DOWN + UP)


@pytest.mark.parametrize("kind", ["voxels", "points"])
def test_the_heads(kind):
    on_voxels = kind == "voxels"
    pyramid, ladder = (voxel_pyramid(), None) if on_voxels else (point_pyramid(), PointLadder([], []))
    head = unsettle(PyramidSegmentationHead(WIDTHS, 9, ladder)).eval()
    wide, spread = deepcopy(head).double(), oracle.copy_to_children if on_voxels else oracle.interpolate
    (expected,), feats = by_cloud(pyramid, lambda feats, sites: [oracle.segmentation_head(wide, feats, sites, spread)])
    same_gradients(head(pyramid), [level.feat for level in pyramid], expected, feats)

    offset_to_batch = [level.coords[:, 0] if on_voxels else level.clouds.batch for level in pyramid]
    maxima = [torch.cat([pyramid[level].feat[offset_to_batch[level] == b].amax(0) for level in (2, 3)]) for b in (0, 1)]
    close(PyramidClassificationHead(WIDTHS, ladder)(pyramid), torch.stack(maxima))


def test_rows_that_share_a_site_each_get_its_output():
    pyramid, module = voxel_pyramid(), APCF(WIDTHS).eval()
    doubled = sf.SparseTensor(pyramid[0].feat.repeat(2, 1), pyramid[0].coords.repeat(2, 1))
    close(module([doubled, *pyramid[1:]])[0].feat, module(pyramid)[0].feat.repeat(2, 1))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: APCF([4, 8], highest=False), "needs two levels to fuse"),
        (lambda: APCF(WIDTHS)(voxel_pyramid()[::-1]), r"must have the widths \[5, 8, 6, 7\], finest first"),
        (lambda: APCF(WIDTHS)(point_pyramid()), "SparseLadder joins levels of SparseTensor, not of PointTensor"),
        (lambda: APCF(WIDTHS, PointLadder([1], [4])), "an entry for each level but the coarsest"),
        (lambda: sf.nn.PointConv(3, 4)(torch.zeros(5, 3)), "takes Points or a PointTensor"),
        (lambda: sf.nn.PointConv(3, 4)(random_points([5]), point_pyramid()[0]), "the same clouds"),
    ],
)
def test_mistakes(run, message):
    with pytest.raises(sf.InputError, match=message):
        run()


def test_a_pyramid_whose_levels_do_not_nest_is_refused():
    fine = sf.SparseTensor(torch.randn(50, 4), random_coords(50, 8, low=40))
    in_finest_units = sf.SparseTensor(fine.feat, fine.coords // 2 * 2)
    with pytest.raises(sf.InputError, match="level 1 does not lie where a stride of 2 puts level 0"):
        APCF([4, 4])([fine, in_finest_units])
