"""Where work runs, and how much of it fits there at once."""

import torch

from taskscope.core.errors import InputError

_CPU_BATCH_BYTES = 256 << 20


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device. None or "auto" is the GPU where there is one."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {str(name)!r}. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(
            f"The device is {str(name)!r}, but PyTorch finds {found or 'no'} CUDA GPU{'s' * (found > 1)} here. "
            "Use --device cpu, or check the driver and that PyTorch is a CUDA build."
        )
    return device


def batch_size(bytes_per_item: int, device: torch.device) -> int:
    """How many items to work on at once: a third of the GPU's free memory, or a fixed 256 MB on the CPU."""
    if device.type != "cuda":
        return max(1, _CPU_BATCH_BYTES // max(1, bytes_per_item))
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(1, int(torch.cuda.mem_get_info(device)[0] + reusable) // 3 // max(1, bytes_per_item))
