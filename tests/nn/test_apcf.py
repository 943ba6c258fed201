import pytest
import torch

import sparsefuse as sf
from sparsefuse.nn import APCF, PointLadder, PyramidClassificationHead, PyramidSegmentationHead, SparseLadder
from sparsefuse.structures import PointTensor
from tests.layer_oracles import classification_head, context_fusion, same_as_oracle, segmentation_head
from tests.oracles import close, exact, output_sites, random_coords, random_points, same_gradients, unsettle
from tests.point_oracles import PointPyramid
from tests.voxel_oracles import VoxelPyramid

WIDTHS = [5, 8, 6, 7]
POINTS = {"radii": [0.5, 1, 2], "neighbors": [7, 6, 4], "up_neighbors": 5}
SWITCHES = {
    "full": {},
    "no lowest": {"lowest": False},
    "no highest": {"highest": False},
    "no communication": {"top_down": False, "bottom_up": False},
    "no top-down": {"top_down": False},
    "no bottom-up": {"bottom_up": False},
    "no selection": {"selection": False},
    "two stacks": {"stacks": 2},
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


def pyramid_and_ladder(kind):
    return (voxel_pyramid(), None) if kind == "voxels" else (point_pyramid(), PointLadder(**POINTS, filters=4))


def sites_of(pyramid):
    """As the oracles take them."""
    if isinstance(pyramid[0], sf.SparseTensor):
        return VoxelPyramid([level.coords for level in pyramid])
    return PointPyramid([level.sites.coord.double().split(level.sites.sizes) for level in pyramid], **POINTS)


def check(module, pyramid, **switches):
    def joined(feats):
        return torch.cat([feat.flatten() for feat in feats])

    same_as_oracle(
        module,
        lambda: joined(level.feat for level in module(pyramid)),
        lambda w, *feats: joined(context_fusion(w, feats, sites_of(pyramid), **switches)),
        1e-3,
        [level.feat for level in pyramid],
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.parametrize("kind", ["voxels", "points"])
def test_every_switch_on_both_kinds_of_pyramid(kind, name, training):
    pyramid, ladder = pyramid_and_ladder(kind)
    check(unsettle(APCF(WIDTHS, ladder, **SWITCHES[name])).train(training), pyramid, **SWITCHES[name])


def test_on_every_engine(engine, device):
    module = unsettle(APCF(WIDTHS, SparseLadder(engine=engine))).eval().to(device)
    assert {part.name for part in sf.engines.engines_of(module)} == {engine}
    check(module, voxel_pyramid(device))


def test_as_kernels(kernels):
    check(unsettle(APCF(WIDTHS)).eval().to(kernels), voxel_pyramid(kernels, 40))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["voxels", "points"])
def test_the_segmentation_head(kind, training):
    pyramid, ladder = pyramid_and_ladder(kind)
    head, inputs = unsettle(PyramidSegmentationHead(WIDTHS, 9, ladder)).train(training), [x.feat for x in pyramid]
    same_as_oracle(
        head, lambda: head(pyramid), lambda w, *feats: segmentation_head(w, feats, sites_of(pyramid)), 1e-4, inputs
    )


@pytest.mark.parametrize("kind", ["voxels", "points"])
def test_the_classification_head(kind):
    pyramid, ladder = pyramid_and_ladder(kind)
    inputs = [level.feat for level in pyramid[-2:]]
    feats = exact(*inputs)
    expected = classification_head(feats, sites_of(pyramid), clouds=2)
    same_gradients(PyramidClassificationHead(WIDTHS, ladder)(pyramid), inputs, expected, feats)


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
