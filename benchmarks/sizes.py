"""Cliffs: each feature's slowest neighbour of a fast input, per pixel. A neighbour may cost three times as much."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Row, seconds
from taskscope import fpm, metrics, resample, scattering, singlepixel

Work = Callable[[], object]


def photographs(count: int, height: int, width: int, dtype: type) -> np.ndarray:
    from skimage.data import camera

    crops = [np.roll(camera(), 29 * index, 1) for index in range(count)]
    return (resample.resize(np.stack(crops)[:, None], (height, width), "bilinear") / 255).astype(dtype)


def ptychography(images: np.ndarray) -> Work:
    scope = fpm.Microscope(0.63, 0.1, 2.76, fpm.led_grid(9, 4, 90))
    capture = fpm.simulate(images.repeat(2, -1).repeat(2, -2), scope, 2)
    return partial(fpm.reconstruct, capture, "projection", 5, 2)


def single_pixel(method: str, images: np.ndarray) -> Work:
    readings = singlepixel.simulate(images, singlepixel.patterns(images.shape[2:], ratio=0.2))
    return partial(singlepixel.reconstruct, readings, method)


def scattered(images: np.ndarray) -> Work:
    grid = {"pixels": images.shape[2:], "size_m": 0.0014 * max(images.shape[2:])}
    scanner = scattering.Scanner.ring(wavelength_m=0.0084, radius_m=1.6, transmitters=4, receivers=90, **grid)
    return partial(scattering.simulate, 0.1 * images, scanner)


FEATURES: dict[str, tuple[int, Callable[[np.ndarray], Work]]] = {
    "PSNR": (256, lambda images: partial(metrics.psnr, images, images / 2)),
    "SSIM": (256, lambda images: partial(metrics.ssim, images, images / 2)),
    "`spline5` resize": (256, lambda images: partial(resample.resize, images, (224, 224))),
    "`spline5` rotation": (256, lambda images: partial(resample.rotate, images, 30)),
    "`fsmr` rotation": (128, lambda images: partial(resample.rotate, images, 30, "fsmr")),
    "FPM `projection`": (64, ptychography),
    **{f"single-pixel `{name}`": (128, partial(single_pixel, name)) for name in ("hybrid", "tv", "l1")},
    "scattering simulation": (64, scattered),
}


def neighbours(side: int) -> dict[str, tuple[int, int, int, type]]:
    return {
        "one image": (1, side, side, np.float32),
        "17 images": (17, side, side, np.float32),
        "float64": (16, side, side, np.float64),
        f"{side - 1} px": (16, side - 1, side - 1, np.float32),
        f"{side + 3} px": (16, side + 3, side + 3, np.float32),
        f"{side * 7 // 8} x {side * 5 // 4} px": (16, side * 7 // 8, side * 5 // 4, np.float32),
    }


def cpu() -> Iterator[Row]:
    for feature, (side, prepare) in FEATURES.items():
        costs = {}
        for name, case in {"fast": (16, side, side, np.float32), **neighbours(side)}.items():
            images = photographs(*case)
            costs[name] = seconds(prepare(images), repeats=3) / images.size * side**2
        fast = costs.pop("fast")
        worst, second, *_ = sorted(costs, key=costs.__getitem__, reverse=True)
        check = f"next is {second}, at {fast / costs[second]:.2f}x"
        yield Row(f"{feature}, {worst}", costs[worst], f"each of 16 at {side} px", fast, 0.33, check)
