"""What every reader does about a file that is missing, damaged or too large."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import TypeAlias

from taskscope.core.errors import InputError, TaskscopeError, unknown_name

AnyPath: TypeAlias = str | os.PathLike[str]

MAX_PIXELS = 250_000_000
MAX_FRAMES = 100_000
MAX_FILES = 2_000_000
MAX_TEXT_BYTES = 256 << 20
MAX_CELLS = 10_000_000
MAX_LOADED_BYTES = 8 << 30
"""For one file or array that has to be in memory whole."""
MAX_UNPACKED_BYTES = 256 << 30
"""For everything in one archive, or one array that is read in parts."""

# Real pictures never pack this well, so a large file that does is a mistake or a trap.
_MAX_PACKING = 200
_HARMLESS_BYTES = 1 << 30
_NAMES_SHOWN = 5
_BUILTIN = {"builtin:fashion-mnist": Path(__file__).parent / "bundled" / "fashion-mnist.npz"}


def existing(path: AnyPath) -> Path:
    """`path`, once it is known to exist."""
    if not os.fspath(path).strip():
        raise InputError("The path is empty. Name a file or a folder.")
    found = Path(path).expanduser()
    # An accent can be stored with its letter or apart from it, and both look the same.
    for spelling in (found, *(Path(unicodedata.normalize(form, str(found))) for form in ("NFC", "NFD"))):
        if spelling.exists():
            return spelling
    nearest = get_close_matches(found.name, [other.name for other in found.parent.glob("*")], n=1, cutoff=0.75)
    remedy = f"Did you mean {found.parent / nearest[0]}?" if nearest else "Check the path."
    raise InputError(f"There is no file or folder {found.absolute()}. {remedy}")


def resolve_source(source: AnyPath) -> Path:
    """The file or folder that a path or a bundled set's name stands for."""
    name = str(source).lower()
    if not name.startswith("builtin:"):
        return existing(source)
    if name not in _BUILTIN:
        raise unknown_name("bundled set", str(source), _BUILTIN)
    return _BUILTIN[name]


def existing_file(path: AnyPath) -> Path:
    found = existing(path)
    if found.is_dir():
        raise InputError(f"{found} is a folder, but a file is needed here. Name the file.")
    return found


@contextmanager
def reading(name: object, kind: str) -> Iterator[None]:
    """Turn whatever a decoder raises into a message that names the file."""
    try:
        yield
    except (TaskscopeError, PermissionError, ImportError):
        raise
    except MemoryError:
        raise InputError(f"{name} doesn't fit in this machine's memory. Split it into smaller files.") from None
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise InputError(
            f"{name} can't be read as {kind} ({cause}). It may be truncated or damaged: replace or remove it."
        ) from error


@contextmanager
def unlogged(library: str) -> Iterator[None]:
    """Keep a decoder's remarks off the terminal while it runs: what matters becomes an error."""

    def silence(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(library)
    logger.addFilter(silence)
    try:
        yield
    finally:
        logger.removeFilter(silence)


def require_at_most(count: int, limit: int, name: object, unit: str) -> None:
    if count > limit:
        raise InputError(f"{name} holds {count:,} {unit}, and the limit is {limit:,}. Split it, or make it smaller.")


def require_unpackable(unpacked: int, packed: int, name: object, limit: int = MAX_UNPACKED_BYTES) -> None:
    require_at_most(unpacked, min(limit, max(_HARMLESS_BYTES, _MAX_PACKING * packed)), name, "bytes unpacked")


def listed(names: Iterable[object]) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    more = len(texts) - _NAMES_SHOWN
    return ", ".join(texts[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
