import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskscope import fpm
from taskscope.core.errors import InputError

OPTICS = {"wavelength_um": 0.63, "na": 0.1, "pixel_um": 2.76}


@pytest.mark.parametrize(
    ("order", "cells"),
    [
        ("raster", [(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 0), (0, 1)]),
        ("snake", [(-1, -1), (-1, 0), (-1, 1), (0, 1), (0, 0), (0, -1)]),
        ("spiral", [(0, 0), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]),
    ],
)
def test_grid_orders(order, cells):
    assert np.array_equal(fpm.led_grid(3, 4, 90, order).positions_mm[:6], 4 * np.array(cells))


@given(st.integers(1, 12), st.sampled_from(["snake", "spiral"]))
def test_snakes_and_spirals_visit_every_led_by_single_steps(count, order):
    positions = fpm.led_grid(count, 2, 90, order).positions_mm
    assert sorted(map(tuple, positions)) == list(map(tuple, fpm.led_grid(count, 2, 90).positions_mm))
    assert (abs(np.diff(positions, axis=0)).sum(1) == 2).all()


def test_rings_turn_from_the_columns_towards_the_rows():
    positions = fpm.led_rings([1, 4], [0, 3], 50, start_deg=[0, 90]).positions_mm
    assert positions == pytest.approx(np.array([(0, 0), (3, 0), (0, -3), (-3, 0), (0, 3)]))


def test_directions_and_the_eight_orientations():
    leds = fpm.Leds([(3, 4)], 12)
    assert leds.directions() == pytest.approx(np.array([[3 / 13, 4 / 13]]))
    turned = [tuple(leds.oriented(orientation).positions_mm[0]) for orientation in range(8)]
    assert turned == [(3, 4), (3, -4), (-3, 4), (-3, -4), (4, 3), (4, -3), (-4, 3), (-4, -3)]


def test_a_microscope_is_a_frozen_value():
    microscope = fpm.Microscope(**OPTICS, leds=fpm.led_grid(3, 4, 90))
    assert pickle.loads(pickle.dumps(microscope)) == microscope
    with pytest.raises(ValueError, match="read-only"):
        microscope.leds.positions_mm[0, 0] = 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wavelength_um": 630}, "wavelength_um is 630.*micrometres"),
        ({"wavelength_um": 6.3e-7}, "wavelength_um.*micrometres"),
        ({"pixel_um": 2.76e-6}, "pixel_um.*micrometres"),
        ({"pixel_um": 6.5}, "can't sample NA 0.1.*magnification"),
        ({"na": 10}, "na is 10"),
        ({"height_mm": 0.09}, "height_mm.*millimetres"),
        ({"height_mm": 9}, "overlap.*millimetres"),
        ({"scale": 1e-3}, "same angle.*millimetres"),
        ({"scale": 1e3}, "grazes.*millimetres"),
    ],
)
def test_a_length_in_the_wrong_unit_is_named(change, message):
    def reconstruct(height_mm=90, scale=1, **optics):
        leds = fpm.Leds(scale * fpm.led_grid(5, 4, 90).positions_mm, height_mm)
        fpm.reconstruct(fpm.Capture(np.ones((25, 16, 16)), fpm.Microscope(**OPTICS | optics, leds=leds)))

    with pytest.raises(InputError, match=message):
        reconstruct(**change)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((8, 16, 16), {}, "8 frames but 9 LEDs"),
        ((16, 16, 9), {}, "Move the frame axis"),
        ((9, 16, 16), {"dark": np.zeros((4, 4))}, "dark frame"),
        ((9, 16, 16), {"exposures": [1, 2]}, "2 exposures for 9 frames"),
    ],
)
def test_a_capture_that_does_not_match_is_refused(shape, settings, message):
    with pytest.raises(InputError, match=message):
        fpm.Capture(np.ones(shape), fpm.Microscope(**OPTICS, leds=fpm.led_grid(3, 4, 90)), **settings)
