"""FSMR straight from its equations, in NumPy, with the authors' settings. It is the baseline, and the tests' oracle."""

from functools import cache

import numpy as np

BLOCK, SUPPORT, BASIS, PRIOR, GAIN = 8, 16, 32, 0.93, 0.5


def cosines(offsets):
    """(frequency, sample) along one axis, at these offsets from the block's centre."""
    return np.cos(np.pi * np.arange(BASIS)[:, None] * (offsets + BASIS / 2) / BASIS)


def model_block(points, values, top, left, iterations=1000):
    """The target's block at (top, left), from `values` at the (n, 2) `points`."""
    offsets = points - np.array([top, left]) - (BLOCK - 1) / 2
    near = (np.abs(offsets) < SUPPORT / 2).all(1)
    (rows, columns), mean = map(cosines, offsets[near].T), values[near].mean()
    projections, coefficients = (rows * (values[near] - mean)) @ columns.T, np.zeros((BASIS, BASIS))
    norms = rows**2 @ (columns**2).T
    norms[norms < 1e-4 * near.sum()] = np.inf
    priorities = PRIOR ** np.hypot(*np.indices((BASIS, BASIS))) / norms
    gram_column = cache(lambda down, across: (rows * (rows[down] * columns[across])) @ columns.T)
    for _ in range(iterations):
        best = divmod(np.argmax(priorities * projections**2), BASIS)
        amount = GAIN * projections[best] / norms[best]
        coefficients[best] += amount
        projections -= amount * gram_column(*best)
    pixels = cosines(np.arange(BLOCK) - (BLOCK - 1) / 2)
    return pixels.T @ coefficients @ pixels + mean


def rotated_points(side, degrees):
    """Where an anticlockwise turn takes the pixels of a square."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (np.indices((side, side)).reshape(2, -1).T - (side - 1) / 2) @ [[cosine, sine], [-sine, cosine]] + (
        side - 1
    ) / 2


def resized_points(before, after):
    return (np.indices(before).reshape(2, -1).T + 0.5) * np.divide(after, before) - 0.5
