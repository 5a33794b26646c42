"""Inverse scattering in two dimensions: simulate scattered fields, and recover the permittivity from them."""

from taskscope.core.errors import PoorFitWarning
from taskscope.scattering.decoder import Decoder, load_decoder
from taskscope.scattering.files import read_measurement, write_measurement
from taskscope.scattering.instrument import Measurement, Scanner
from taskscope.scattering.reconstruction import Reconstruction, backproject, reconstruct
from taskscope.scattering.simulation import simulate
from taskscope.scattering.training import Recipe, train

__all__ = [
    "Decoder",
    "Measurement",
    "PoorFitWarning",
    "Recipe",
    "Reconstruction",
    "Scanner",
    "backproject",
    "load_decoder",
    "read_measurement",
    "reconstruct",
    "simulate",
    "train",
    "write_measurement",
]
