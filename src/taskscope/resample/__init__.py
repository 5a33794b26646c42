"""Resize, rotate, warp and fill images: Pillow's kernels, a quintic spline and frequency-selective resampling."""

from taskscope.resample.geometry import resize, rotate, warp, zoom
from taskscope.resample.instrument import AUTHORS, Pursuit
from taskscope.resample.methods import METHODS
from taskscope.resample.reconstruction import fill, to_grid

__all__ = ["AUTHORS", "METHODS", "Pursuit", "fill", "resize", "rotate", "to_grid", "warp", "zoom"]
