"""Random changes to each training batch, drawn on its device."""

import math

import torch
from torch.nn import functional

from taskscope.learn.recipe import Recipe


def augment(pictures: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """Flip, shift, rotate, zoom and recolour each of the (N, C, H, W) pictures by its own draw.

    The warp is PyTorch's bilinear one, which a CUDA graph can replay. The `augment` step offers the other kernels.
    """
    count, channels, height, width = pictures.shape

    def within(bound: float, *shape: int) -> torch.Tensor:
        return bound * (2 * torch.rand(count, *shape, device=pictures.device) - 1)

    if recipe.flip:
        pictures = torch.where(within(1, 1, 1, 1) < 0, pictures.flip(-1), pictures)
    if recipe.shift or recipe.rotate_degrees or recipe.zoom:
        angle, scale = within(math.radians(recipe.rotate_degrees)), 1 + within(recipe.zoom)
        cosine, sine = angle.cos() / scale, angle.sin() / scale
        # Whole-pixel shifts don't blur. The grid runs from -1 to 1 along each side, whatever its length.
        right, down = (within(recipe.shift * side).round() * 2 / side for side in (width, height))
        rows = cosine, -sine * height / width, right, sine * width / height, cosine, down
        with torch.autocast(pictures.device.type, enabled=False):
            grid = functional.affine_grid(torch.stack(rows, 1).view(count, 2, 3), list(pictures.shape), False)
            pictures = functional.grid_sample(pictures, grid, padding_mode="border", align_corners=False)
    if recipe.colour:
        pictures = (pictures * (1 + within(recipe.colour, channels, 1, 1))).clamp(0, 1)
    return pictures
