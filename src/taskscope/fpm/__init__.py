"""Fourier ptychographic microscopy: simulate an LED-array microscope, and reconstruct its captures."""

from taskscope.fpm.instrument import Capture, Microscope
from taskscope.fpm.leds import Leds, led_grid, led_rings
from taskscope.fpm.options import Options
from taskscope.fpm.reconstruction import reconstruct
from taskscope.fpm.result import Estimates, Reconstruction
from taskscope.fpm.simulation import simulate

__all__ = [
    "Capture",
    "Estimates",
    "Leds",
    "Microscope",
    "Options",
    "Reconstruction",
    "led_grid",
    "led_rings",
    "reconstruct",
    "simulate",
]
