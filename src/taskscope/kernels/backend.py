"""Which form of a hot unit of work runs: Numba on the CPU, Triton on the GPU, or plain PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch

Backend = Literal["numba", "triton", "torch"]

_forced: ContextVar[Backend | None] = ContextVar("backend", default=None)


def choose_backend(*tensors: torch.Tensor) -> Backend:
    """The fastest back end for these inputs. Gradients need plain PyTorch.

    A caller whose kernel doesn't cover the sizes at hand uses its PyTorch form whatever this says.
    """
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "torch"
    if forced := _forced.get():
        return forced
    if not tensors or tensors[0].is_cpu:
        return "numba"
    return "triton" if tensors[0].is_cuda and _has_triton() else "torch"


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Force a back end, to compare a kernel with its PyTorch form."""
    token = _forced.set(backend)
    try:
        yield
    finally:
        _forced.reset(token)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
