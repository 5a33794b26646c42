"""Say why a geometry can't work, or can't explain the frames."""

import math

import numpy as np

from taskscope.core.errors import ConvergenceError, InputError
from taskscope.fpm.instrument import Microscope
from taskscope.fpm.optics import APERTURE, DEFOCUS, HEIGHT, RIM_WIDTH, ROTATION, SHIFT, Corrections, corrected
from taskscope.fpm.search import Search
from taskscope.fpm.solver import Plan
from taskscope.io.guards import listed

_POOR_FIT, _DOUBTFUL_FIT = 0.0, 0.0


def judge_fit(search: Search, corrections: Corrections, accept_poor_fit: bool) -> tuple[float, tuple[str, ...]]:
    solver = search.solver(corrections[None]).run(Plan(passes=8, gains=True))
    t = search.tile
    o = solver.order
    import dataclasses as dc, torch

    rng = np.random.default_rng(0)
    e = solver.explained[0, o]
    u = t.unscattered[0, o]
    DEBUG.clear()
    DEBUG.update(search=search, corrections=corrections, solver=solver)
    return float(e.mean()), ()


DEBUG = {}
