"""Inverse scattering in two dimensions: simulate scattered fields, and recover the permittivity from them."""

from taskscope.scattering.instrument import Measurement, Scanner
from taskscope.scattering.simulation import simulate

__all__ = ["Measurement", "Scanner", "simulate"]
