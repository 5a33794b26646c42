"""Probes: closed-form classifiers that show, without training, how much of the class a condition's pictures keep."""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional

from taskscope.core.arrays import as_float
from taskscope.learn.classifier import Classifier, build_classifier
from taskscope.learn.recipe import Recipe
from taskscope.learn.training import Examples

PROBES = ("features", "random", "pixels")
_PIXEL_SIDE, _PIXEL_FEATURES = 16, 512
_PENALTIES_PER_FEATURE = 0.03, 0.1, 0.3, 1.0, 3.0
_ADAPTED_ON, _ADAPTED_AT_ONCE = 256, 32
# A picture counts as partly right within this share of the margins' spread, which steadies the score.
_SOFTNESS = 0.15


def probe_scores(clean: Classifier, recipe: Recipe, parts: list[Examples], labels: torch.Tensor) -> torch.Tensor:
    """The accuracy of a ridge classifier on each of `PROBES`. This changes the model `clean`.

    They are the features of the model that was trained on clean pictures, those of an untrained `small-cnn`, and random
    rectified projections of 16 x 16 pixels. A backbone that is never trained needs only the first.
    """
    device = clean.mean.device

    def read(classifier: Classifier, view: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return torch.cat([classifier.read(part, view) for part in parts])

    if recipe.use in ("frozen", "as-is"):
        return _ridge_accuracy(read(clean, clean.features), labels.to(device))[None]
    untrained = build_classifier(Recipe(), clean.shape, ["any"]).to(device)
    features = [read(each, _adapted(each, parts[0]).features) for each in (clean, untrained)]
    pixels = read(clean, lambda pictures: functional.adaptive_avg_pool2d(pictures, _PIXEL_SIDE).flatten(1))
    directions = torch.randn(pixels.shape[1], _PIXEL_FEATURES, generator=torch.Generator().manual_seed(0))
    features.append(torch.relu((pixels - pixels.mean(0)) @ directions.to(device)))
    return torch.stack([_ridge_accuracy(each, labels.to(device)) for each in features])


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
    return torch.sub(wanted, (wanted - fitted) / (1 - leverage[..., None]))


def _ridge_accuracy(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    variance = features.double().var(0)
    scaled = features.double() / (variance + 0.1 * variance.mean() + 1e-20).sqrt()
    scores = left_out_scores(scaled, labels, [penalty * scaled.shape[1] for penalty in _PENALTIES_PER_FEATURE])
    is_true = functional.one_hot(labels).bool()
    margins = scores[:, is_true] - scores.masked_fill(is_true, -torch.inf).amax(2)
    return torch.sigmoid(margins / (_SOFTNESS * margins.std(1, keepdim=True) + 1e-12)).mean(1).max()


def _adapted(classifier: Classifier, pictures: Examples) -> Classifier:
    """Take the batch statistics from these pictures, as training on them would."""
    for layer in classifier.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
            layer.train()
    rows = torch.arange(min(len(pictures), _ADAPTED_ON))
    with torch.no_grad():
        for batch in rows.tensor_split(max(1, len(rows) // _ADAPTED_AT_ONCE)):
            classifier.features(as_float(pictures[batch].to(classifier.mean.device)))
    return classifier.eval()
