"""Probes: closed-form classifiers that show, without training, how much of the class a condition's pictures keep."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from taskscope.learn.classifier import Classifier
from taskscope.learn.training import Examples

PROBES = ("features", "pixels")
_PIXEL_SIDE = 16
_PENALTIES_PER_FEATURE = 0.03, 0.1, 0.3, 1.0, 3.0


def probe_scores(clean_classifier: Classifier, parts: list[Examples], labels: torch.Tensor) -> torch.Tensor:
    """The accuracy of a ridge classifier on the clean model's features, and of one on 16 x 16 pixels."""

    def pixels(pictures: torch.Tensor) -> torch.Tensor:
        return functional.adaptive_avg_pool2d(pictures, _PIXEL_SIDE).flatten(1)

    views = clean_classifier.features, pixels
    features = (torch.cat([clean_classifier.read(part, view) for part in parts]) for view in views)
    return torch.stack([_ridge_accuracy(each, labels.to(each.device)) for each in features])


def left_out_scores(features: torch.Tensor, labels: torch.Tensor, penalties: Sequence[float]) -> torch.Tensor:
    """Ridge regression from (N, F) features to one-hot labels, each row fitted without itself: (penalty, N, class)."""
    centred = features - features.mean(0)
    count, width = centred.shape
    if width < count:
        strengths, axes = torch.linalg.eigh(centred.T @ centred)
        components = centred @ axes / strengths.clamp(min=1e-12).sqrt()
    else:
        strengths, components = torch.linalg.eigh(centred @ centred.T)
    wanted = functional.one_hot(labels).to(features.dtype)
    kept = strengths.clamp(min=0) / (strengths.clamp(min=0) + features.new_tensor(penalties)[:, None])
    fitted = wanted.mean(0) + components @ (kept[..., None] * (components.T @ (wanted - wanted.mean(0))))
    leverage = kept @ components.square().T + 1 / count
    return wanted - (wanted - fitted) / (1 - leverage[..., None])


def _ridge_accuracy(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    variance = features.double().var(0)
    scaled = features.double() / (variance + 0.1 * variance.mean() + 1e-20).sqrt()
    scores = left_out_scores(scaled, labels, [penalty * scaled.shape[1] for penalty in _PENALTIES_PER_FEATURE])
    return (scores.argmax(2) == labels).double().mean(1).max()
