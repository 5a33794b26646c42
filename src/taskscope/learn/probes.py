"""Probes: closed-form classifiers that show, without training, how much of the class a condition's pictures keep."""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional

from taskscope.core.arrays import as_float
from taskscope.learn.classifier import Classifier, build_classifier
from taskscope.learn.recipe import Recipe
from taskscope.learn.training import Examples

PROBES = ("features", "untrained")
_PIXEL_SIDE, _PIXEL_FEATURES = 16, 512
_PATCHED_SIDE, _PATCH, _FILTERS, _REGIONS, _PATCHES_SAMPLED = 32, 6, 32, 3, 8000
_LEAST_SCORED = 512
_PENALTIES_PER_FEATURE = 0.01, 0.03, 0.1, 0.3, 1.0, 3.0
_ADAPTED_ON, _ADAPTED_AT_ONCE = 256, 32
# A picture counts as partly right within this share of the margins' spread, which steadies the score.
_SOFTNESS = 0.15


def probe_scores(clean: Classifier, recipe: Recipe, parts: list[Examples], labels: torch.Tensor) -> torch.Tensor:
    """The accuracy of each of `PROBES` on `parts`, the training and the validation pictures. This changes `clean`.

    The first is a ridge classifier on the features of the model that was trained on clean pictures. The second is the
    vote of three, on an untrained `small-cnn`, on patches and on pixels. A fixed backbone needs only the first.
    """
    device = clean.mean.device
    labels = labels.to(device)

    def read(classifier: Classifier, view: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return torch.cat([classifier.read(part, view) for part in parts])

    if recipe.use in ("frozen", "as-is"):
        return _soft_accuracy(_ridge(read(clean, clean.features), labels), labels)[None]
    # The model knows its training pictures by heart, which flatters the conditions that are nearly clean.
    unseen = slice(-max(len(parts[-1]), _LEAST_SCORED), None)
    learned = _ridge(read(clean, _adapted(clean, parts[0]).features), labels, unseen)
    untrained = _adapted(build_classifier(Recipe(), clean.shape, ["any"]).to(device), parts[0])
    small = read(
        clean, lambda pictures: functional.interpolate(pictures, _PATCHED_SIDE, mode="bilinear", antialias=True)
    )
    views = read(untrained, untrained.features), _patch_features(small), _pixel_features(small)
    vote = torch.stack([_ridge(view, labels) for view in views]).sum(0)
    return torch.stack([_soft_accuracy(learned, labels[unseen]), _soft_accuracy(vote, labels)])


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


def _ridge(features: torch.Tensor, labels: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
    """The left-out class scores of `rows`, with the penalty that suits them best."""
    variance = features.double().var(0)
    scaled = features.double() / (variance + 0.1 * variance.mean() + 1e-20).sqrt()
    scores = left_out_scores(scaled, labels, [penalty * scaled.shape[1] for penalty in _PENALTIES_PER_FEATURE])[:, rows]
    return scores[_soft_accuracy(scores, labels[rows]).argmax()]


def _soft_accuracy(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Of (..., N, class) scores."""
    is_true = functional.one_hot(labels, scores.shape[-1]).bool()
    margins = scores[..., is_true] - scores.masked_fill(is_true, -torch.inf).amax(-1)
    return torch.sigmoid(margins / (_SOFTNESS * margins.std(-1, keepdim=True) + 1e-12)).mean(-1)


def _pixel_features(small: torch.Tensor) -> torch.Tensor:
    """Random rectified projections."""
    pixels = functional.adaptive_avg_pool2d(small, _PIXEL_SIDE).flatten(1)
    directions = torch.randn(pixels.shape[1], _PIXEL_FEATURES, generator=torch.Generator().manual_seed(0))
    return torch.relu((pixels - pixels.mean(0)) @ directions.to(pixels.device))


def _patch_features(small: torch.Tensor) -> torch.Tensor:
    """Whitened patches of these same pictures as filters (Coates, Ng and Lee, 2011), rectified both ways and pooled."""
    patches = functional.unfold(small[:_ADAPTED_ON], _PATCH, stride=2).mT.flatten(0, 1)
    patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))[:_PATCHES_SAMPLED]]
    mean = patches.mean(0)
    strengths, axes = torch.linalg.eigh(torch.cov(patches.T))
    whitening = axes * (strengths.clamp(min=0) + 0.1 * strengths.mean() + 1e-12).rsqrt() @ axes.T
    filters = functional.normalize((patches[:_FILTERS] - mean) @ whitening) @ whitening
    kernels, features = filters.view(_FILTERS, -1, _PATCH, _PATCH), []
    for batch in small.split(_ADAPTED_ON):
        responses = functional.conv2d(batch, kernels, -filters @ mean, stride=2)
        features.append(functional.adaptive_avg_pool2d(torch.cat([responses, -responses], 1).relu_(), _REGIONS))
    return torch.cat(features).flatten(1)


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
