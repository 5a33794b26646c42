"""Every command that takes images gives the same result for an odd file as for a plain copy of what it shows."""

import json
import shutil

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from taskscope.io.images import read_picture

MICROSCOPE = "--wavelength-um 0.63 --na 0.1 --pixel-um 2.3 --height-mm 80 --grid 3 --pitch-mm 4"
RING = "--pixels 16 --size-m 0.0225 --radius-m 0.2 --transmitters 2 --receivers 8"
ONE_OF_EACH_KIND = "basi0g01", "basn0g16", "basi2c16", "basn4a16", "basn6a08", "tbbn3p08", "Portrait_6", "Abyssinian_34"


def shown(path):
    """(H, W, C) in 0..1 over white, by other decoders."""
    if path.suffix == ".png":
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    else:
        with Image.open(path) as image:
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
    values = pixels / np.iinfo(pixels.dtype).max
    return values[..., :-1] * values[..., -1:] + 1 - values[..., -1:] if values.shape[2] in (2, 4) else values


@pytest.fixture(scope="module")
def pairs(real_data, tmp_path_factory):
    """By name: an odd file, and a float TIFF of what it shows."""
    odd, plain = tmp_path_factory.mktemp("odd"), tmp_path_factory.mktemp("plain")
    expected = {}
    for path in sorted((real_data / "formats").glob("*/*.*g")):
        expected[odd / path.name] = shown(shutil.copy(path, odd / path.name))
    ramp = np.linspace(0, 1, 24 * 32 * 3).reshape(3, 24, 32).transpose(1, 2, 0) ** 2
    for name, pixels, white, options in (
        ("lzw.tif", ramp, 255, {"compression": "lzw"}),
        ("16-bit.tif", ramp, 65535, {}),
        ("12-bit.tif", ramp[..., 2], 4095, {}),
        ("grey.ome.tif", ramp[..., 2], 65535, {}),
    ):
        stored = np.rint(pixels * white).astype(np.min_scalar_type(white))
        tifffile.imwrite(odd / name, stored, **options)
        expected[odd / name] = stored / white
    Image.fromarray(np.uint8(255 * ramp)).convert("CMYK").save(odd / "cmyk.jpg")
    expected[odd / "cmyk.jpg"] = shown(odd / "cmyk.jpg")
    for path, values in expected.items():
        photometric = "rgb" if np.atleast_3d(values).shape[2] == 3 else "minisblack"
        image = values if photometric == "rgb" else values.reshape(values.shape[:2])
        tifffile.imwrite(plain / f"{path.stem}.tif", image.astype(np.float32), photometric=photometric)
    assert len(expected) == 161 + 11 + 5
    return {path.stem: (path, plain / f"{path.stem}.tif") for path in expected}


def test_compare(cli, pairs):
    for name, (odd, plain) in pairs.items():
        if name.startswith("Portrait") and name not in ONE_OF_EACH_KIND:
            continue
        assert float(json.loads(cli("compare", odd, plain, "--json").stdout)["psnr_db"]) > 53, name


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("resize --scale 1", lambda picture: picture),
        ("rotate --degrees 90 --expand", lambda picture: np.rot90(picture, 1, (1, 2))),
    ],
    ids=["resize", "rotate"],
)
def test_resample(cli, pairs, tmp_path, command, expected):
    assert cli("resample", *command.split(), pairs["lzw"][0].parent, "-o", tmp_path / "out").code == 0
    for odd, plain in pairs.values():
        [written] = (tmp_path / "out").glob(f"{odd.name}*")
        error = abs(read_picture(written) - expected(read_picture(plain)))
        # A JPEG is written as one again.
        assert error.mean() < 3 / 255 if written.suffix == ".jpg" else error.max() < 2 / 255, odd.name


def from_hdf5(path, key):
    with h5py.File(path) as file:
        return file[key][()]


@pytest.mark.parametrize(
    ("command", "out", "read"),
    [
        (f"fpm simulate {MICROSCOPE}", "out.h5", lambda out: from_hdf5(out, "ptychogram")),
        ("single-pixel simulate --size 8", "out", lambda out: tifffile.imread(out / "sample.tif")),
        (f"scattering simulate {RING}", "out", lambda out: 10 * tifffile.imread(out / "contrast.tif")),
    ],
    ids=["fpm", "single-pixel", "scattering"],
)
def test_simulate(cli, pairs, tmp_path, command, out, read):
    for name in (*ONE_OF_EACH_KIND, "lzw", "16-bit", "12-bit", "grey.ome", "cmyk"):
        results = []
        for path in pairs[name]:
            assert cli(*command.split(), path, "-o", tmp_path / out, "--force").code == 0, name
            results.append(read(tmp_path / out))
        assert abs(results[0] - results[1]).max() < 0.01, name
