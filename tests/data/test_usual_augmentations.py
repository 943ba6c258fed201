import numpy as np
import pytest

from sparsefuse.data import Cloud
from sparsefuse.data.augment import ColorAutoContrast, ColorDropout, ElasticDistortion
from sparsefuse.data.features import color


def shifts(coord, seed=0):
    sample = Cloud(coord=np.float32(coord))
    ElasticDistortion(0.2, 0.4, probability=1)(sample, np.random.default_rng(seed))
    return sample.coord - np.float32(coord)


def test_elastic_distortion_has_the_size_of_twice_blurred_noise():
    """Two box blurs leave 19/81 of the variance, along each axis. On the grid's nodes nothing is interpolated."""
    nodes = np.random.default_rng(1).integers(-40, 40, (20_000, 3)) * 0.2
    assert shifts(nodes).std(0) == pytest.approx([0.4 * (19 / 81) ** 1.5] * 3, rel=0.1)
    assert abs(np.corrcoef(shifts(nodes).ravel(), shifts(nodes, seed=1).ravel())[0, 1]) < 0.1


def test_elastic_distortion_tears_nothing_and_takes_any_extent():
    line = np.arange(-10, 10, 0.002)[:, None] * [1, 0.7, 0.4]
    moved = shifts(np.r_[line, [[1e5, 0, 0]]])
    assert abs(np.diff(moved[:-1], axis=0)).max() < 0.002 < moved.std()


def test_auto_contrast_moves_each_channel_the_same_share_towards_the_full_range():
    before = np.float32([[0.4, 0.2, 0.7], [0.5, 0.25, 0.7], [0.6, 0.4, 0.7]])
    sample = Cloud(coord=np.zeros((3, 3)), color=before.copy())
    ColorAutoContrast(probability=1)(sample, np.random.default_rng(0))
    share, stretched = 1 - sample.color[0, 0] / 0.4, np.array([[0, 0, 0.7], [0.5, 0.25, 0.7], [1, 1, 0.7]])
    assert 0 < share < 1 and sample.color == pytest.approx(before + share * (stretched - before), abs=1e-6)


def test_dropped_colour_gives_a_feature_of_zero_in_that_share_of_samples():
    rng = np.random.default_rng(0)
    samples = [Cloud(coord=np.zeros((2, 3)), color=np.ones((2, 3), np.float32)) for _ in range(400)]
    for sample in samples:
        ColorDropout(probability=0.25)(sample, rng)
    assert np.mean([not color(sample).any() for sample in samples]) == pytest.approx(0.25, abs=0.06)
