"""Fourier ptychographic microscopy: simulate an LED-array microscope, and reconstruct its captures."""

from taskscope.fpm.instrument import Capture, Microscope
from taskscope.fpm.leds import Leds, led_grid, led_rings
from taskscope.fpm.result import Reconstruction
from taskscope.fpm.simulation import simulate

__all__ = ["Capture", "Leds", "Microscope", "Reconstruction", "led_grid", "led_rings", "simulate"]
