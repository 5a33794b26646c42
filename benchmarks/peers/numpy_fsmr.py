"""FSMR straight from its equations, in NumPy, with the authors' settings. It is the baseline, and the tests' oracle."""

import numpy as np

BLOCK, SUPPORT, BASIS, PRIOR, GAIN = 8, 16, 32, 0.93, 0.5


def cosines(down, across):
    """(wave, sample) at these offsets from the block's centre."""
    rows, columns = (np.cos(np.pi * np.arange(BASIS)[:, None] * (each + BASIS / 2) / BASIS) for each in (down, across))
    return (rows[:, None] * columns).reshape(BASIS * BASIS, -1)


def model_block(points, values, top, left, iterations=1000):
    """The target's block at (top, left), from `values` at the (n, 2) `points`."""
    offsets = points - np.array([top, left]) - (BLOCK - 1) / 2
    near = (np.abs(offsets) < SUPPORT / 2).all(1)
    waves, mean = cosines(*offsets[near].T), values[near].mean()
    residual, coefficients = values[near] - mean, np.zeros(len(waves))
    norms = (waves**2).sum(1)
    norms[norms < 1e-4 * near.sum()] = np.inf
    priors = PRIOR ** np.hypot(*np.indices((BASIS, BASIS))).ravel()
    for _ in range(iterations):
        projections = waves @ residual
        best = np.argmax(priors * projections**2 / norms)
        amount = GAIN * projections[best] / norms[best]
        coefficients[best] += amount
        residual -= amount * waves[best]
    pixels = np.indices((BLOCK, BLOCK)).reshape(2, -1) - (BLOCK - 1) / 2
    return (coefficients @ cosines(*pixels)).reshape(BLOCK, BLOCK) + mean


def rotated_points(side, degrees):
    """Where an anticlockwise turn takes the pixels of a square."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (np.indices((side, side)).reshape(2, -1).T - (side - 1) / 2) @ [[cosine, sine], [-sine, cosine]] + (
        side - 1
    ) / 2


def resized_points(before, after):
    return (np.indices(before).reshape(2, -1).T + 0.5) * np.divide(after, before) - 0.5
