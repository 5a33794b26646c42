"""A user's ONNX file as a module that gives class scores."""

from pathlib import Path

import torch
from torch import nn

from taskscope.core.errors import InputError
from taskscope.core.step import ImageShape


class OnnxModel(nn.Module):
    """Takes (N, C, H, W) floats, whether the file has its channels first or last, and a fixed batch size or not."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            import onnxruntime
        except ImportError:
            raise InputError(f"{path} needs ONNX Runtime: pip install onnxruntime") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise InputError(f"Can't load {path} as an ONNX model: {error}") from None
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type != "tensor(float)":
            found = "; ".join(f"{entry.type} {entry.shape}" for entry in inputs)
            raise InputError(f"{path} takes {found}. Export it with one float input of shape (N, C, H, W).")
        self.input_name = inputs[0].name
        self.batch, *self.sizes = (size if isinstance(size, int) else None for size in inputs[0].shape)
        self.channels_last = self.sizes[2] in (1, 3) and self.sizes[0] not in (1, 3)

    def input_shape(self, offered: ImageShape) -> ImageShape:
        """The sizes that the file fixes, and `offered` for the rest."""
        fixed = [self.sizes[2], *self.sizes[:2]] if self.channels_last else self.sizes
        return ImageShape(*(size or free for size, free in zip(fixed, offered, strict=True)))

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        batch = self.batch or len(pictures)
        whole_batches = pictures[torch.arange(-(-len(pictures) // batch) * batch) % len(pictures)]
        laid_out = whole_batches.movedim(1, -1) if self.channels_last else whole_batches
        feeds = ({self.input_name: part.contiguous().numpy(force=True)} for part in laid_out.split(batch))
        scores = torch.cat([torch.from_numpy(self.session.run(None, feed)[0]) for feed in feeds])
        return scores[: len(pictures)].to(pictures.device)
