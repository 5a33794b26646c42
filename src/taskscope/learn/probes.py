"""Probes: closed-form classifiers that show, without training, how much of the class a condition's pictures keep."""

import torch
from torch.nn import functional

from taskscope.learn.classifier import Classifier
from taskscope.learn.training import Examples

PROBES = ("features", "pixels")
_PIXEL_SIDE = 16
_PENALTIES = 0.03, 0.1, 0.3, 1.0, 3.0


def probe_scores(clean_classifier: Classifier, parts: list[Examples], labels: torch.Tensor) -> torch.Tensor:
    """The accuracy of a ridge classifier on the clean model's features, and of one on 16 x 16 pixels."""

    def pixels(pictures: torch.Tensor) -> torch.Tensor:
        return functional.adaptive_avg_pool2d(pictures, _PIXEL_SIDE).flatten(1)

    views = clean_classifier.features, pixels
    features = (torch.cat([clean_classifier.read(part, view) for part in parts]) for view in views)
    return torch.stack([ridge_accuracy(each, labels.to(each.device)) for each in features])


def ridge_accuracy(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Leave-one-out accuracy of ridge regression from (N, F) features to one-hot labels, at the best penalty."""
    centred = features.double() - features.double().mean(0)
    scaled = centred / (centred.square().mean(0) + 0.1 * centred.square().mean() + 1e-20).sqrt()
    count, width = scaled.shape
    if width < count:
        strengths, axes = torch.linalg.eigh(scaled.T @ scaled)
        components = scaled @ axes / strengths.clamp(min=1e-12).sqrt()
    else:
        strengths, components = torch.linalg.eigh(scaled @ scaled.T)
    wanted = functional.one_hot(labels).double()
    projected = components.T @ (wanted - wanted.mean(0))
    accuracies = []
    for penalty in _PENALTIES:
        kept = strengths.clamp(min=0) / (strengths.clamp(min=0) + penalty * width)
        residual = wanted - wanted.mean(0) - components @ (kept[:, None] * projected)
        leverage = components.square() @ kept + 1 / count
        left_out = wanted - residual / (1 - leverage).clamp(min=1e-9)[:, None]
        accuracies.append((left_out.argmax(1) == labels).double().mean())
    return torch.stack(accuracies).max()
