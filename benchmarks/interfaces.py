"""The same work through the other interfaces that users call: a cold command line, a `DataLoader`, a study's step."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import Row, real_data, seconds
from taskscope import resample
from taskscope.core.step import StepContext
from taskscope.resample.step import ResampleStep

COMPARE = """
import sys
from skimage import io, metrics
image, reference = map(io.imread, sys.argv[1:])
metrics.peak_signal_noise_ratio(reference, image)
metrics.structural_similarity(image, reference, channel_axis=2, gaussian_weights=True, use_sample_covariance=False)
"""
RESIZE = """
import sys
from pathlib import Path
from PIL import Image
for path in Path(sys.argv[1]).rglob("*.jpg"):
    Image.open(path).resize((224, 224), Image.BICUBIC).save(Path(sys.argv[2], path.name), quality=95, subsampling=0)
"""


def cold(*arguments: object) -> float:
    command = [sys.executable, *map(str, arguments)]
    return seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), repeats=1)


def command_rows(photographs: Path, scratch: Path) -> Iterator[Row]:
    first = Image.open(next(photographs.rglob("*.jpg")))
    for size in (512, 512), (4000, 3000):
        pair = scratch / "image.jpg", scratch / "reference.jpg"
        for path, quality in zip(pair, (30, 95), strict=True):
            first.resize(size).save(path, quality=quality)
        ours, theirs = cold("-m", "taskscope", "compare", *pair), cold("-c", COMPARE, *pair)
        yield Row(f"`compare` from a cold start, {size[0]} x {size[1]} RGB", ours, "a scikit-image script", theirs, 1)
    # A second run into the same folder would find its work done.
    options = "--size", 224, "--method", "bicubic", "-o"
    folders = (scratch / f"resized-{run}" for run in range(2))
    command = [sys.executable, "-m", "taskscope", "resample", "resize", photographs, *map(str, options)]
    ours = seconds(lambda: subprocess.run([*command, next(folders)], check=True, capture_output=True), repeats=1)
    theirs = cold("-c", RESIZE, photographs, scratch)
    yield Row("`resample resize` from a cold start, 680 JPEGs", ours, "a Pillow script", theirs, 1)


def loader_rows(photographs: Path) -> Iterator[Row]:
    def epoch(*steps: object) -> float:
        images = ImageFolder(photographs, transforms.Compose([*steps, transforms.PILToTensor()]))
        return seconds(lambda: sum(len(labels) for _, labels in DataLoader(images, 32)), repeats=1)

    for method in "bilinear", "bicubic":
        mode = transforms.InterpolationMode(method)
        ours = epoch(resample.Resize((224, 224), method), resample.RandomRotation(30, method))
        theirs = epoch(transforms.Resize((224, 224), mode), transforms.RandomRotation(30, mode))
        yield Row(
            f"`DataLoader`, {method} resize and rotation, 680 JPEGs", ours, "torchvision", theirs, 1, "with decoding"
        )


def cpu() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        photographs = Path(folder, "photographs")
        with zipfile.ZipFile(real_data() / "classification/flowers17.zip") as archive:
            archive.extractall(photographs)
        yield from command_rows(photographs, Path(folder))
        yield from loader_rows(photographs)
    images = torch.rand(17, 3, 181, 250)
    ours = partial(ResampleStep(size=96, method="bicubic").apply, images, StepContext())
    theirs = partial(torch.nn.functional.interpolate, images, 96, mode="bicubic", antialias=True)
    yield Row("`resample` step, 17 RGB 250 x 181 to 96", seconds(ours), "PyTorch", seconds(theirs), 1)
