"""NumPy in gives NumPy out; a tensor gives a tensor on its device."""

from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from taskscope.core.errors import InputError

Array: TypeAlias = NDArray[Any] | torch.Tensor
ArrayT = TypeVar("ArrayT", bound=Array)


def as_tensor(values: Any, name: str = "the array") -> torch.Tensor:
    """`values` as a tensor of the same number type. It may share their memory, so never write to it."""
    if isinstance(values, torch.Tensor):
        return values
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Pass an array of one shape.") from None
    if array.dtype.kind not in "buifc":
        raise InputError(f"Expected numbers in {name}, found {array.dtype}. Pass a NumPy array or a tensor.")
    # PyTorch takes neither a foreign byte order, nor read-only memory, nor negative strides.
    if not (array.flags.behaved and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(array)


def as_float(values: Any, name: str = "the images") -> torch.Tensor:
    """Pictures as floats: uint8 and uint16 are scaled to 0..1; float32, float64 and complex values stay as they are."""
    tensor = as_tensor(values, name)
    if tensor.dtype in (torch.uint8, torch.uint16):
        return tensor.to(torch.float32).div_(torch.iinfo(tensor.dtype).max)
    return tensor if tensor.dtype == torch.float64 or tensor.is_complex() else tensor.to(torch.float32)


def like(result: torch.Tensor, original: ArrayT) -> ArrayT:
    """`result` as the kind of array that the caller passed in."""
    if isinstance(original, torch.Tensor):
        return cast("ArrayT", result.to(original.device))
    return cast("ArrayT", result.numpy(force=True))


def require_finite(tensor: torch.Tensor, name: str) -> None:
    """Refuse NaN and infinity, and say where the first one is."""
    # One sum is far cheaper than a mask, and any bad value spoils it.
    if not (tensor.is_floating_point() or tensor.is_complex()) or torch.isfinite(tensor.detach().sum()):
        return
    bad = torch.nonzero(~torch.isfinite(tensor))
    if len(bad):
        raise InputError(
            f"Found {len(bad):,} NaN or infinite values in {name}, the first at index {tuple(bad[0].tolist())}. "
            "Replace or remove them."
        )
