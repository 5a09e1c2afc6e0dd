import numpy as np
import pytest

from clients.data.scaling import full_scale
from clients.training.augmentation import Changes, augment


def changed(image, scale=(0, 255), left_right=False, up_down=False, **amounts):
    amounts = {"brightness": 0, "hue": 0, "contrast": 1} | amounts
    draws = {name: np.float32([value]) for name, value in amounts.items()}
    changes = Changes(np.array([left_right]), np.array([up_down]), **draws)
    return augment(np.array([image]), changes, scale)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 100], [150, 250]]),
        ({"left_right": True}, [[100, 0], [250, 150]]),
        ({"up_down": True}, [[150, 250], [0, 100]]),
        ({"brightness": 0.2}, [[51, 151], [201, 255]]),
        ({"contrast": 2}, [[0, 75], [175, 255]]),
        ({"hue": 0.1}, [[0, 100], [150, 250]]),
    ],
)
def test_a_grey_image_by_hand(options, expected):
    image = np.array([[0, 100], [150, 250]], np.uint8)
    np.testing.assert_allclose(changed(image, **options), expected, atol=1e-3)


def test_a_third_of_a_turn_makes_red_green_in_either_layout():
    red = np.zeros((5, 5, 3), np.uint8) + np.uint8([255, 0, 0])
    np.testing.assert_allclose(changed(red, hue=1 / 3)[0, 0], [0, 255, 0], atol=1e-3)
    planar = changed(np.moveaxis(red, -1, 0), hue=1 / 3)
    np.testing.assert_allclose(planar[:, 0, 0], [0, 255, 0], atol=1e-3)


def test_brightness_is_a_share_of_the_datas_own_range():
    decibels = np.float32([[-130, -80], [-100, -90]])
    result = changed(decibels, full_scale(decibels), brightness=0.1)
    np.testing.assert_allclose(result, [[-125, -80], [-95, -85]], atol=1e-3)


def test_draws_span_their_ranges(rng):
    draws = Changes.draw(5000, rng)
    assert draws.flip_left_right.mean() == pytest.approx(0.5, abs=0.03)
    assert (draws.flip_left_right & draws.flip_up_down).mean() == pytest.approx(0.25, abs=0.03)
    ranges = [(v.min(), v.max()) for v in (draws.brightness, draws.hue, draws.contrast)]
    np.testing.assert_allclose(ranges, [(-0.2, 0.2), (-0.1, 0.1), (0.5, 2)], atol=0.005)
