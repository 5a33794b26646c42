import json

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from taskscope.io.images import write_image

GENERATOR = np.random.default_rng(0)
TRUTH = GENERATOR.integers(0, 256, (3, 20, 31)) / 255
NOISY = (TRUTH + 0.05 * GENERATOR.standard_normal(TRUTH.shape)).clip(0, 1)


@pytest.fixture
def compare(cli, tmp_path):
    def run(image, reference, *options):
        write_image(tmp_path / "image.tif", image)
        write_image(tmp_path / "reference.tif", reference)
        return cli("compare", tmp_path / "image.tif", tmp_path / "reference.tif", *options)

    return run


def stored(values, dtype, white):
    return (values * white if dtype == "float32" else np.rint(values * white)).astype(dtype)


@pytest.mark.parametrize(
    ("image_type", "reference_type"),
    [
        (("uint8", 255), ("uint8", 255)),
        (("uint16", 4095), ("uint16", 4095)),
        (("uint16", 65535), ("uint8", 255)),
        (("float32", 1), ("uint8", 255)),
        (("float32", 4095), ("uint16", 4095)),
        (("uint8", 255), ("float32", 1)),
        (("float32", 255), ("float32", 255)),
    ],
)
def test_figures_equal_scikit_image(compare, image_type, reference_type):
    image, reference = stored(NOISY, *image_type), stored(TRUTH, *reference_type)
    summary = json.loads(compare(image, reference, "--json").stdout)
    pair = reference / reference_type[1], image / image_type[1]
    assert summary["psnr_db"] == pytest.approx(peak_signal_noise_ratio(*pair, data_range=1), abs=1e-3)
    expected = structural_similarity(
        *pair, channel_axis=0, gaussian_weights=True, use_sample_covariance=False, data_range=1
    )
    assert summary["ssim"] == pytest.approx(expected, abs=1e-5)
    assert summary["data_range"] == reference_type[1]


def test_an_overshoot_does_not_change_the_scale(compare):
    reference = stored(TRUTH, "uint16", 4095)
    for options, white in (((), 4095), (("--data-range", 65535), 65535)):
        summary = json.loads(compare(reference + 100, reference, "--json", *options).stdout)
        assert summary["psnr_db"] == pytest.approx(20 * np.log10(white / 100), abs=1e-3)


def test_equal_and_tiny_pictures(compare):
    picture = stored(TRUTH[:1, :5], "uint8", 255)
    finished = compare(picture, picture.repeat(3, 0), "--json")
    summary = json.loads(finished.stdout, parse_constant=pytest.fail)
    assert (summary["psnr_db"], summary["ssim"]) == ("Infinity", None)
    assert "11 x 11" in finished.stderr
    assert compare(picture, picture).stdout.split()[:2] == ["psnr_db", "Infinity"]


def test_bad_input_gives_one_message(compare, cli, tmp_path):
    finished = compare(NOISY[:, 1:], TRUTH)
    assert (finished.code, finished.stderr.count("\n")) == (2, 1)
    assert "19 rows x 31 columns" in finished.stderr
    assert "Did you mean" in cli("compare", tmp_path / "imge.tif", tmp_path / "reference.tif").stderr
