"""Linear estimates: x = S A' (A S A' + noise I)^-1 y for a prior's covariance S, and zero-fill, where S = I."""

from dataclasses import replace
from functools import lru_cache

import torch

from taskscope.core.cg import Solution, conjugate_gradient
from taskscope.singlepixel.covariance import Covariance
from taskscope.singlepixel.instrument import Patterns
from taskscope.singlepixel.prior import Prior

_TOLERANCE = 1e-4
_EXACT_TOLERANCE = 1e-6
_SCORING_STEPS = 3
_MAX_DIRECT_PIXELS = 64 * 64
_MAX_DIRECT_PATTERNS = 2048
_PATTERNS_PER_IMAGE = 32  # building the matrices takes as long as iterating on one image for this many patterns


def zero_fill(data: torch.Tensor, patterns: Patterns, tolerance: float | None, max_iterations: int) -> Solution:
    """The image of least energy that gives `data` (N, count)."""
    if not patterns.padded:
        return _exact(patterns.back_project(data))
    solution = conjugate_gradient(
        lambda weights: patterns.measure(patterns.back_project(weights)),
        data,
        tolerance=tolerance or _EXACT_TOLERANCE,
        max_iterations=max_iterations,
    )
    return replace(solution, values=patterns.back_project(solution.values))


def prefers_matrices(patterns: Patterns, images: int) -> bool:
    """Whether to factorise A S A' once, instead of iterating on each of the images."""
    return patterns.pixels <= _MAX_DIRECT_PIXELS and len(patterns) <= min(
        _MAX_DIRECT_PATTERNS, _PATTERNS_PER_IMAGE * images
    )


def solve_by_matrices(data: torch.Tensor, noise: torch.Tensor, patterns: Patterns, prior: Prior) -> Solution:
    """In the eigenvectors of A S A', each image's own noise level is a diagonal."""
    variances, eigenvalues, vectors, responses = (part.to(data) for part in _factorise(prior, patterns, data.device))
    weights = (data @ vectors) / (eigenvalues + _relative_noise(data, noise, variances))
    return _exact((weights @ responses).unflatten(1, patterns.shape))


def solve_by_iteration(
    data: torch.Tensor,
    noise: torch.Tensor,
    patterns: Patterns,
    prior: Prior,
    tolerance: float | None,
    max_iterations: int,
) -> Solution:
    """Conjugate gradients, on the system scaled to a unit diagonal so that weak patterns count as much as strong."""
    covariance = _covariance(prior, patterns, data.dtype, data.device)
    ridge = _relative_noise(data, noise, covariance.variances)
    scale = (covariance.variances + ridge).rsqrt()

    def system(scaled: torch.Tensor) -> torch.Tensor:
        weights = scale * scaled
        return scale * torch.addcmul(patterns.measure(covariance.with_pixels(weights)), ridge, weights)

    solution = conjugate_gradient(
        system, scale * data, tolerance=tolerance or _TOLERANCE, max_iterations=max_iterations
    )
    return replace(solution, values=covariance.with_pixels(scale * solution.values))


def _relative_noise(data: torch.Tensor, noise: torch.Tensor, variances: torch.Tensor) -> torch.Tensor:
    """(N, 1): the noise variance over the image's, which is read from the data, so their unit doesn't matter.

    It is the likeliest value for independent coefficients, by Fisher scoring.
    """
    power, variances = noise[:, None].square(), variances[1:]
    if not len(variances) or not power.any():
        return power
    excess = data.detach()[:, 1:].square() - power
    weights = variances.expand_as(excess)
    for _ in range(_SCORING_STEPS):
        # Where noise hides the image, the estimate's standard error stands in for it.
        floor = power * torch.linalg.vector_norm(weights, dim=1, keepdim=True)
        signal = torch.maximum((weights * excess).sum(1, keepdim=True), floor) / (weights @ variances[:, None])
        ratio = power / signal.clamp(min=1e-20)
        weights = variances / (variances + ratio).square()
    return ratio


@lru_cache(2)
def _covariance(prior: Prior, patterns: Patterns, dtype: torch.dtype, device: torch.device) -> Covariance:
    with torch.inference_mode(False):
        return Covariance(prior, patterns, torch.empty(0, dtype=dtype, device=device))


@lru_cache(2)
def _factorise(prior: Prior, patterns: Patterns, device: torch.device) -> tuple[torch.Tensor, ...]:
    with torch.inference_mode(False):
        covariance = _covariance(prior, patterns, torch.float64, device)
        responses, gram = covariance.matrices()
        eigenvalues, vectors = torch.linalg.eigh(gram)
        parts = covariance.variances, eigenvalues, vectors, vectors.T @ responses.flatten(1)
        return tuple(part.float() for part in parts)


def _exact(images: torch.Tensor) -> Solution:
    return Solution(images, images.new_zeros(1, len(images)), images.new_ones(len(images), dtype=torch.bool))
