"""The orthonormal DCT-II of the last two axes, as two matrix products."""

import math
from functools import lru_cache

import torch


def analyse(images: torch.Tensor) -> torch.Tensor:
    rows, columns = (_cosines(side, images.device) for side in images.shape[-2:])
    return rows @ images @ columns.T


def synthesise(coefficients: torch.Tensor) -> torch.Tensor:
    rows, columns = (_cosines(side, coefficients.device) for side in coefficients.shape[-2:])
    return rows.T @ coefficients @ columns


def laplacian(like: torch.Tensor) -> torch.Tensor:
    """(H, W): the squared gradient of each cosine. In this basis it is diagonal."""
    down, across = (2 - 2 * torch.cos(torch.arange(side).to(like) * math.pi / side) for side in like.shape[-2:])
    return down[:, None] + across


@lru_cache(8)
@torch.inference_mode(False)
def _cosines(side: int, device: torch.device) -> torch.Tensor:
    steps = torch.arange(side, dtype=torch.float64, device=device)
    return torch.nn.functional.normalize(torch.cos(math.pi / side * torch.outer(steps, steps + 0.5)), dim=1).float()
