"""Errors that a user can act on. The command line prints one as a single message and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class TaskscopeError(Exception):
    """Names the setting or file, the value found, what is allowed and what to do."""


class InputError(TaskscopeError, ValueError):
    """A setting, array or file that can't be used."""


class ConvergenceError(TaskscopeError, RuntimeError):
    """A solver could not reach a result that is safe to use."""


def unknown_name(what: str, found: object, allowed: Iterable[str]) -> InputError:
    """The error for a name that is not among `allowed`, with the nearest one suggested."""
    names = list(allowed)
    nearest = get_close_matches(str(found).lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {found!r}.{hint} Use one of: {', '.join(names)}.")


class PoorFitWarning(UserWarning):
    """A result was returned, but it explains the measurement worse than noise accounts for."""
