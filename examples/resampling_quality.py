"""Measure every way of resampling against ground truth, and print the tables of docs/resampling.md.

    python examples/resampling_quality.py PHOTOGRAPHS [--quick]

Each photograph, of 512 pixels a side or more, is used in grey. It stands for a scene, which a simulated camera sees
at a third of its resolution through a Gaussian blur of half a pixel. The camera can turn and zoom, which gives truth.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import fft, ndimage
from scipy.interpolate import griddata

from taskscope import resample
from taskscope.io.images import find_images

SCENE_PIXELS = 3
BLUR_PIXELS = 0.5
DEGREES = 30


def psnr(images, truth, where=np.s_[:, :]):
    squares = [((image.astype(float) - each)[where] ** 2).mean() for image, each in zip(images, truth, strict=True)]
    return f"{np.mean(10 * np.log10(255**2 / np.array(squares))):.1f}"


def middle(picture, side):
    top, left = (picture.shape[0] - side) // 2, (picture.shape[1] - side) // 2
    return picture[top : top + side, left : left + side]


def photograph(scenes, side, pixel, degrees=0):
    """What the camera records with `side` pixels of `pixel` scene pixels each."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    down, across = (np.mgrid[:side, :side] - (side - 1) / 2) * pixel
    places = np.array([cosine * down + sine * across, cosine * across - sine * down]) + (scenes.shape[1] - 1) / 2
    blurred = ndimage.gaussian_filter(scenes.astype(float), BLUR_PIXELS * pixel, axes=(1, 2))
    return np.float32([ndimage.map_coordinates(scene, places, order=5, mode="reflect") for scene in blurred])


def band_limited(images, side):
    """The ideal reduction: every frequency that `side` pixels can hold, and no other."""
    spectra = fft.dctn(images, axes=(1, 2), norm="forward")
    return fft.idctn(spectra[:, :side, :side], axes=(1, 2), norm="forward")


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def regular_rows(pictures, side, methods):
    crops, scenes = (np.stack([middle(each, size) for each in pictures]) for size in (side, SCENE_PIXELS * side))
    disc = np.hypot(*(np.mgrid[:side, :side] - (side - 1) / 2)) < side * 7 / 16
    seen, turned = (photograph(scenes, side, SCENE_PIXELS, degrees) for degrees in (0, DEGREES))
    large, small = side * 3 // 2, side * 9 // 20
    closer = photograph(scenes, large, SCENE_PIXELS * side / large)
    for name, code in ("bilinear", Image.Resampling.BILINEAR), ("bicubic", Image.Resampling.BICUBIC):
        back = [np.asarray(Image.fromarray(crop).rotate(DEGREES, code).rotate(-DEGREES, code)) for crop in crops]
        rotated = [np.asarray(Image.fromarray(each).rotate(DEGREES, code)) for each in seen]
        yield f"Pillow's {name}", psnr(back, crops, disc), psnr(rotated, turned, disc), "", ""
    for method in methods:
        yield (
            f"`{method}`",
            psnr(resample.rotate(resample.rotate(crops, DEGREES, method), -DEGREES, method), crops, disc),
            psnr(resample.rotate(seen, DEGREES, method), turned, disc),
            psnr(resample.resize(seen, (large, large), method), closer),
            psnr(resample.resize(seen, (small, small), method), band_limited(seen, small)),
        )


def triangulated(points, values, side, method):
    """SciPy's griddata, with the nearest value outside the points' hull."""
    grid = tuple(np.mgrid[:side, :side])
    inside, nearest = (griddata(points, values.T.astype(float), grid, each) for each in (method, "nearest"))
    return np.where(np.isnan(inside), nearest, inside).transpose(2, 0, 1).clip(0, 255)


def scattered_rows(pictures, side):
    crops, generator = np.stack([middle(each, side) for each in pictures]), np.random.default_rng(0)
    masks = [generator.random((side, side)) < share for share in (0.25, 0.5)]
    points = generator.uniform(-0.5, side - 0.5, (side * side // 2, 2))
    values = np.stack([ndimage.map_coordinates(crop, points.T, float, order=5, mode="reflect") for crop in crops])
    problems = [*((np.argwhere(known), crops[:, known]) for known in masks), (points, values)]
    for method in "linear", "cubic":
        yield f"SciPy's griddata, {method}", *(psnr(triangulated(*each, side, method), crops) for each in problems)
    for method in "fsmr", "plane-wave":
        filled = [resample.fill(crops * known, known, method) for known in masks]
        gridded = resample.to_grid(points, values, (side, side), method).clip(0, 255)
        yield f"`{method}`", *(psnr(each, crops) for each in (*filled, gridded))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", type=Path, help="a folder, such as the Kodak suite")
    parser.add_argument("--quick", action="store_true", help="tiny crops and two methods")
    options = parser.parse_args()
    pictures = [np.asarray(Image.open(path).convert("L")) for path in find_images(options.photographs).paths]
    side, methods = (20, ("spline5", "fsmr")) if options.quick else (160, resample.METHODS)
    header = "dB", f"{DEGREES} degrees and back", "rotation", "enlargement, 1.5x", "reduction, 0.45x"
    print_table(header, regular_rows(pictures, side, methods))
    header = "dB", "fill, 25 % known", "fill, 50 % known", "to_grid, a point for two pixels"
    print_table(header, scattered_rows(pictures, side))


if __name__ == "__main__":
    main()
