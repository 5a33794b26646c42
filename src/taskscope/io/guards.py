"""What every reader does about a file that is damaged, too large or of another version."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from taskscope.core.errors import InputError, TaskscopeError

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


def require_format(found: float, known: int, name: object) -> None:
    if found != known:
        remedy = "Upgrade taskscope" if found > known else "Make it again"
        raise InputError(f"{name} has format version {found:g}, and this taskscope reads {known}. {remedy}.")
