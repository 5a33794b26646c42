"""Hadamard single-pixel imaging: choose patterns, simulate a detector, and turn readings into images."""

from taskscope.singlepixel.export import MirrorDevice, export_patterns
from taskscope.singlepixel.files import load_patterns, load_prior, save_patterns, save_prior
from taskscope.singlepixel.hadamard import hadamard_transform
from taskscope.singlepixel.instrument import Patterns, Readings
from taskscope.singlepixel.orders import ORDERS, patterns
from taskscope.singlepixel.prior import Prior, compressive_ratio, fit_prior, significant_patterns
from taskscope.singlepixel.reconstruction import METHODS, Reconstruction, reconstruct
from taskscope.singlepixel.runs import Run, read_run
from taskscope.singlepixel.simulation import simulate

__all__ = [
    "METHODS",
    "ORDERS",
    "MirrorDevice",
    "Patterns",
    "Prior",
    "Readings",
    "Reconstruction",
    "Run",
    "compressive_ratio",
    "export_patterns",
    "fit_prior",
    "hadamard_transform",
    "load_patterns",
    "load_prior",
    "patterns",
    "read_run",
    "reconstruct",
    "save_patterns",
    "save_prior",
    "significant_patterns",
    "simulate",
]
