"""A whole field through the command line, from a cold start: reading, calibration, every tile, and the results."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from scipy.ndimage import uniform_filter
from skimage import color, data

from benchmarks.harness import Row
from taskscope import fpm

SIDE, PERIOD, UPSAMPLE = 2048, 256, 4
LIMIT_S = 120
STATED = fpm.Microscope(0.63, 0.1, 2.76, fpm.led_grid(15, 4, 90))
FLAGS = "--wavelength-um 0.63 --na 0.1 --pixel-um 2.76 --grid 15 --pitch-mm 4 --height-mm 90"


def write_frames(folder: Path, side: int) -> np.ndarray:
    """Noisy 16-bit TIFFs of a repeating sample, out of focus, under a shifted and turned array. Returns one period."""
    sample = (0.2 + 0.8 * data.camera() / 255) * np.exp(1j * (color.rgb2gray(data.astronaut()) - 0.5))
    sample = np.pad(sample, (0, PERIOD * UPSAMPLE - len(sample)), "symmetric")
    true = replace(STATED, leds=STATED.leds.moved((0.6, -0.8), 2))
    frames = fpm.simulate(sample, true, defocus_um=100, photons_per_pixel=20_000, read_noise_electrons=2).frames
    folder.mkdir()
    for number, frame in enumerate((20_000 * frames + 100).round().astype(np.uint16), 1):
        tifffile.imwrite(folder / f"frame{number}.tif", np.tile(frame, (side // PERIOD,) * 2))
    return sample


def quality(amplitude: np.ndarray, sample: np.ndarray) -> str:
    """The PSNR after a scale fit, and how far the error of any line of pixels strays: a seam would stand out there."""
    periods = amplitude.reshape(-1, len(sample), len(amplitude) // len(sample), len(sample))
    truth = abs(sample).astype(np.float32)[:, None]
    errors = (periods * (truth.mean() / amplitude.mean()) - truth).reshape(amplitude.shape)
    psnr_db = -10 * np.log10(np.square(errors).mean())
    seam = max(abs(uniform_filter(errors.mean(axis), 2 * UPSAMPLE)[16:-16]).max() for axis in (0, 1))
    return f"{psnr_db:.1f} dB; no row or column off by over {seam:.1%}"


def whole_field(device: str, side: int = SIDE) -> Row:
    with TemporaryDirectory() as scratch:
        frames, out = Path(scratch, "frames"), Path(scratch, "out")
        sample = write_frames(frames, side)
        command = [sys.executable, "-m", "taskscope", "fpm", "reconstruct", frames, "-o", out, *FLAGS.split()]
        start = time.perf_counter()
        with subprocess.Popen(
            [*command, "--device", device],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"},
        ) as process:
            usage = os.wait4(process.pid, 0)[2]
        elapsed = time.perf_counter() - start
        summary = json.loads((out / "summary.json").read_text())
        check = quality(tifffile.imread(out / "amplitude.tif"), sample)
    return Row(
        f"FPM, a {side} x {side} x 225 capture from TIFFs to results, calibration included, {device}, two threads",
        elapsed,
        "the limit",
        LIMIT_S,
        1,
        f"{usage.ru_maxrss / 2**20:.1f} GB at most; {summary['tiles']} tiles; {check}",
    )


def cpu() -> Iterator[Row]:
    yield whole_field("cpu")


def gpu() -> Iterator[Row]:
    yield whole_field("cuda")
