"""Stratified, seeded splits that depend on the pictures alone: not on their names, their order or their copies."""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskscope.core.errors import InputError
from taskscope.core.wording import counted, listed
from taskscope.io.labelled import LabelledSet

Indices: TypeAlias = NDArray[np.int64]

_SHARES = {"train": 0.65, "validation": 0.15, "test": 0.2}


class Splits(NamedTuple):
    """Indices into a labelled set. Every prefix of each is stratified too."""

    train: Indices
    validation: Indices
    test: Indices
    notes: list[str]


def split(
    labelled: LabelledSet,
    train_size: int | None = None,
    validation_size: int | None = None,
    test_size: int | None = None,
    seed: int = 0,
    folds: int | None = None,
    fold: int = 0,
) -> Splits:
    """Divide a set. Without sizes, 20 % of it is for testing, 15 % for validation and the rest for training.

    Splits that the source gives are kept, and missing ones are taken from its training images. With `folds`, all
    images are pooled and the test set is part `fold` of that many. Of equal pictures only one is used.
    """
    _check(train_size, validation_size, test_size, seed, folds, fold)
    notes: list[str] = []
    given = {} if folds else labelled.given_splits or {}
    if folds and labelled.given_splits:
        notes.append(f"The source's own splits are pooled, to make {folds} folds.")
    usable = _without_copies(labelled, given, notes)
    pools = {name: np.intersect1d(indices, usable) for name, indices in given.items()} or {"train": usable}
    pools = {name: _shuffled(labelled, indices, seed) for name, indices in pools.items()}
    rest, rare = _set_rare_aside(labelled, pools.pop("train"), len(_SHARES) - len(pools), notes)
    if folds:
        pools["test"], rest = _fold(labelled, rest, folds, fold)
    sizes = {"test": test_size, "validation": validation_size}
    parts = {name: _first(labelled, pool, sizes.pop(name), name) for name, pool in pools.items()}
    defaults = _default_sizes(sizes, train_size, len(rest))
    for place, (name, size) in enumerate(sizes.items()):
        parts[name], rest = _carve(labelled, rest, size, defaults.get(name, 0), len(sizes) - place, name)
    train = _first(labelled, np.concatenate([rest, rare]), train_size, "train")
    if (used := len(train) + sum(map(len, parts.values()))) < len(usable):
        notes.append(f"The sizes asked for use {used:,} of the {len(usable):,} images.")
    return Splits(train, parts["validation"], parts["test"], notes)


def _check(
    train_size: int | None, validation_size: int | None, test_size: int | None, seed: int, folds: int | None, fold: int
) -> None:
    sizes = {"train_size": train_size, "validation_size": validation_size, "test_size": test_size}
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise InputError(f"{name} is {size}, but it should be 1 or more. Leave it out to use the default.")
    if seed < 0:
        raise InputError(f"seed is {seed}, but it should be 0 or more.")
    if folds is not None and (folds < 2 or not 0 <= fold < folds):
        raise InputError(f"folds is {folds} and fold is {fold}. Use 2 or more folds, and count fold from 0.")


def _without_copies(labelled: LabelledSet, given: dict[str, Indices], notes: list[str]) -> Indices:
    # The copy that stays is the one held out, so that a given test set remains whole.
    order = np.concatenate([given[name] for name in reversed(given)]) if given else np.arange(len(labelled))
    groups = defaultdict(list)
    for index, digest in zip(order.tolist(), labelled.digests[order].tolist(), strict=True):
        groups[digest].append(index)
    kept, copies, disputed = [], [], []
    for group in groups.values():
        if len(group) > 1 and len(set(labelled.labels[group])) > 1:
            disputed.append(" = ".join(labelled.names[index] for index in group[:4]))
        else:
            kept.append(group[0])
            copies += [f"{labelled.names[index]} (same as {labelled.names[group[0]]})" for index in group[1:]]
    if copies:
        notes.append(f"Left out {counted(len(copies), 'duplicate')}: {listed(copies)}.")
    if disputed:
        notes.append(f"Left out {counted(len(disputed), 'picture')} found under different labels: {listed(disputed)}.")
    return np.array(kept, np.int64)


def _shuffled(labelled: LabelledSet, indices: Indices, seed: int) -> Indices:
    """Each picture's place follows from its own digest, so adding one doesn't reshuffle the others."""
    mask, factor = np.random.default_rng(seed).integers(2**64, size=2, dtype=np.uint64)
    keys: NDArray[np.uint64] = (labelled.digests[indices] ^ mask) * (factor | np.uint64(1))
    return indices[keys.argsort()]


def _ranks(labels: Indices) -> Indices:
    """How many of the same class come before each entry."""
    order = labels.argsort(kind="stable")
    ranks = np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _stratified(labelled: LabelledSet, indices: Indices) -> Indices:
    """An order that starts with one picture of each class, and then keeps the classes in proportion."""
    labels = labelled.labels[indices]
    ranks = _ranks(labels)
    return indices[np.where(ranks == 0, 0, (ranks + 0.5) / np.bincount(labels)[labels]).argsort(kind="stable")]


def _set_rare_aside(labelled: LabelledSet, indices: Indices, needed: int, notes: list[str]) -> tuple[Indices, Indices]:
    """Classes with too few pictures to appear in every split can only be trained on."""
    labels = labelled.labels[indices]
    counts = np.bincount(labels, minlength=len(labelled.classes))
    is_rare = counts[labels] < needed
    rare = listed(f"{labelled.classes[labelled.labels[index]]} ({labelled.names[index]})" for index in indices[is_rare])
    if (counts >= needed).sum() < 2:
        raise InputError(
            f"A study needs two classes with {needed} or more different images each. "
            + " ".join([*notes, f"Add images to: {rare or listed(labelled.classes)}."])
        )
    if rare:
        notes.append(f"Classes with fewer than {needed} different images keep them all for training: {rare}.")
    return indices[~is_rare], indices[is_rare]


def _fold(labelled: LabelledSet, indices: Indices, folds: int, fold: int) -> tuple[Indices, Indices]:
    if folds > len(indices):
        raise InputError(f"folds is {folds}, but there are only {len(indices):,} images. Use fewer folds.")
    by_class = indices[labelled.labels[indices].argsort(kind="stable")]
    is_held_out = np.isin(indices, by_class[fold::folds])
    return indices[is_held_out], indices[~is_held_out]


def _default_sizes(sizes: dict[str, int | None], train_size: int | None, count: int) -> dict[str, int]:
    """The sizes left open share what the stated ones leave of `count`, and give way to a large `train_size`."""
    shares = {name: _SHARES[name] for name, size in sizes.items() if size is None}
    held_out, left = sum(shares.values()), count - sum(filter(None, sizes.values()))
    room = min(left * held_out / (held_out + _SHARES["train"]), left - (train_size or 0))
    return {name: int(room * share / held_out + 1e-6) for name, share in shares.items()}


def _carve(
    labelled: LabelledSet, indices: Indices, size: int | None, default: int, later: int, name: str
) -> tuple[Indices, Indices]:
    """Take a stratified part, and leave each class a picture for each of the `later` splits."""
    labels = labelled.labels[indices]
    spare = indices[_ranks(labels) < np.bincount(labels)[labels] - later]
    ordered = _stratified(labelled, indices)
    ordered = ordered[np.isin(ordered, spare)]
    if size is None:
        size = min(len(ordered), max(default, len(np.unique(labels))))
    _require_enough(size, len(ordered), name)
    return ordered[:size], indices[~np.isin(indices, ordered[:size])]


def _first(labelled: LabelledSet, indices: Indices, size: int | None, name: str) -> Indices:
    _require_enough(size or len(indices), len(indices), name)
    if name == "train" and size is not None and size < (classes := len(np.unique(labelled.labels[indices]))):
        raise InputError(f"train_size is {size}, but there are {classes} classes. Ask for at least one image of each.")
    return _stratified(labelled, indices)[:size]


def _require_enough(size: int, available: int, name: str) -> None:
    if not available:
        raise InputError(f"No images are left for the {name} split. Add images, or ask for fewer in the other splits.")
    if size > available:
        raise InputError(
            f"{name}_size is {size:,}, but only {available:,} different images are left for that split. "
            "Ask for fewer, or leave the sizes out."
        )
