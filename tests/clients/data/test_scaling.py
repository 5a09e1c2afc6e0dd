import numpy as np
import pytest

from clients.data.scaling import Scaling, chosen_scaling, default_scaling


def test_bytes_get_a_range_of_one_around_their_mean():
    pixels = np.array([[[0, 255]], [[0, 153]]], np.uint8)
    assert default_scaling(pixels) == Scaling(1 / 255, -0.4)
    assert chosen_scaling("pixels", pixels, Scaling()) == Scaling(1 / 255, 0)


def test_maps_are_standardized_as_a_whole():
    assert default_scaling(np.array([[[-110.0, -114.0]]] * 2)) == Scaling(0.5, 56)


def test_flat_features_are_standardized_one_by_one():
    scaling = default_scaling(np.array([[0.0, 7, 100], [2, 7, 300]]))
    assert scaling.scale == pytest.approx([1, 0, 0.01])
    assert scaling.offset == pytest.approx([-1, 0, -2])


def test_a_rare_value_does_not_become_huge():
    x = np.zeros((10_000, 1))
    x[0] = 5  # A hundred standard deviations out.
    assert default_scaling(x).scale == [2]
