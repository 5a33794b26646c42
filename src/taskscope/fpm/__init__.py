"""Fourier ptychographic microscopy: simulate an LED-array microscope, and reconstruct its captures."""

from taskscope.core.errors import PoorFitWarning
from taskscope.fpm.auto.options import Options
from taskscope.fpm.colour import merge_colour
from taskscope.fpm.description import Setup
from taskscope.fpm.files import read_capture
from taskscope.fpm.formats import write_capture
from taskscope.fpm.instrument import Capture, Microscope
from taskscope.fpm.leds import Leds, led_grid, led_rings
from taskscope.fpm.pupil import ZERNIKE_NAMES
from taskscope.fpm.reconstruction import reconstruct
from taskscope.fpm.refocusing import refocus
from taskscope.fpm.result import Estimates, Reconstruction
from taskscope.fpm.simulation import simulate

__all__ = [
    "ZERNIKE_NAMES",
    "Capture",
    "Estimates",
    "Leds",
    "Microscope",
    "Options",
    "PoorFitWarning",
    "Reconstruction",
    "Setup",
    "led_grid",
    "led_rings",
    "merge_colour",
    "read_capture",
    "reconstruct",
    "refocus",
    "simulate",
    "write_capture",
]
