"""Hadamard single-pixel imaging: choose patterns, simulate a detector, and turn readings into images."""

from taskscope.singlepixel.hadamard import hadamard_transform
from taskscope.singlepixel.instrument import Patterns, Readings
from taskscope.singlepixel.orders import ORDERS, patterns
from taskscope.singlepixel.prior import Prior, compressive_ratio, fit_prior, significant_patterns
from taskscope.singlepixel.reconstruction import METHODS, Reconstruction, reconstruct
from taskscope.singlepixel.simulation import simulate

__all__ = [
    "METHODS",
    "ORDERS",
    "Patterns",
    "Prior",
    "Readings",
    "Reconstruction",
    "compressive_ratio",
    "fit_prior",
    "hadamard_transform",
    "patterns",
    "reconstruct",
    "significant_patterns",
    "simulate",
]
