"""Write docs/api.md from the public names' signatures and docstrings: python docs/api.py"""

import inspect
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

PAGES = {
    "study": "studies.md",
    "fpm": "fpm.md",
    "singlepixel": "single-pixel.md",
    "scattering": "scattering.md",
    "resample": "resampling.md",
    "metrics": "files.md",
}
INTRODUCTION = """# API reference

Import a package by name: `from taskscope import fpm`. All follow the [conventions](architecture.md#conventions).
Errors are in `taskscope.core.errors`: `InputError` and `ConvergenceError`, both a `TaskscopeError`. Calls are silent
unless they run inside `taskscope.core.progress.show_progress()`. `python docs/api.py` writes this page.
"""


def call(name: str, value: object) -> str:
    """The signature without its types, which the package ships for editors."""
    if inspect.isclass(value) and issubclass(value, BaseModel):
        parts = [
            key if field.is_required() else f"{key}={field.default!r}" for key, field in value.model_fields.items()
        ]
        return f"{name}({', '.join(['*', *parts])})"
    if inspect.isclass(value) and issubclass(value, Warning):
        return name
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def entry(name: str, value: object) -> str:
    if isinstance(value, tuple | dict):
        return f"### `{name}`\n\n{', '.join(f'`{each}`' for each in value)}\n"
    if not callable(value):
        return f"### `{name}`\n\n`{value!r}`\n"
    members = vars(value).items() if inspect.isclass(value) else ()
    methods = [key for key, _ in members if not key.startswith(("_", "model_")) and key not in call(name, value)]
    also = f"\n\nIt also has {', '.join(f'`{each}`' for each in methods)}." if methods else ""
    return f"### `{name}`\n\n`{call(name, value)}`\n\n{inspect.getdoc(value)}{also}\n"


def page() -> str:
    parts = [INTRODUCTION]
    for package, guide in PAGES.items():
        module = import_module(f"taskscope.{package}")
        parts.append(f"## `taskscope.{package}`\n\nSee also [its guide]({guide}).\n")
        names = sorted(module.__all__, key=lambda name: (not name.islower(), name.isupper(), name))
        parts += [entry(name, getattr(module, name)) for name in names]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
