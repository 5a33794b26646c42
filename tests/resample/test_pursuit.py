import numpy as np
import pytest
import torch
from PIL import Image
from scipy.interpolate import griddata

from taskscope import resample
from taskscope.core.errors import InputError
from taskscope.kernels.backend import use_backend

DISC = np.hypot(*(np.indices((160, 160)) - 79.5)) < 70


def round_trip(images, method):
    return resample.rotate(resample.rotate(images, 30, method), -30, method)


def test_authors_settings_follow_the_numpy_pursuit_for_20_iterations(numpy_fsmr, texture):
    image, settings = texture(48, 48), resample.AUTHORS.model_copy(update={"iterations": 20})
    for result, points in (
        (resample.rotate(image, 30, settings), numpy_fsmr.rotated_points(48, 30)),
        (resample.resize(image, (40, 35), settings), numpy_fsmr.resized_points((48, 48), (40, 35))),
    ):
        for top, left in np.ndindex(3, 3):
            expected = numpy_fsmr.model_block(points, image.ravel(), 8 + 8 * top, 8 + 8 * left, iterations=20)
            np.testing.assert_allclose(result[8 + 8 * top :, 8 + 8 * left :][:8, :8], expected, atol=1e-5)


def test_plane_waves_follow_a_pursuit_on_the_samples_themselves():
    generator = np.random.default_rng(0)
    offsets, values = generator.uniform(-7.9, 7.9, (150, 2)), generator.random(150)
    settings = resample.Pursuit(iterations=20, overlap=0)
    frequencies, weights = np.mgrid[:16, -16:16].reshape(2, -1), settings.decay ** np.hypot(*offsets.T)
    waves, pixels = (
        np.exp(2j * np.pi / 32 * each @ frequencies) for each in (offsets, np.indices((8, 8)).reshape(2, -1).T - 3.5)
    )
    mean = np.average(values, weights=weights)
    residual, model = values - mean, np.full(64, mean)
    for _ in range(20):
        projections = (weights * residual) @ waves.conj() / weights.sum()
        best = np.argmax(settings.prior ** np.hypot(*frequencies) * np.abs(projections) ** 2)
        residual -= 2 * settings.gain * (projections[best] * waves[:, best]).real
        model += 2 * settings.gain * (projections[best] * pixels[:, best]).real
    np.testing.assert_allclose(resample.to_grid(offsets + 3.5, values, (8, 8), settings).ravel(), model, atol=1e-5)


def test_fsmr_is_near_the_authors_settings_and_far_over_pillow(kodak, decibels):
    bicubic = Image.Resampling.BICUBIC
    pillow = [np.asarray(Image.fromarray(each).rotate(30, bicubic).rotate(-30, bicubic)) for each in kodak]
    fast, authors = (decibels(round_trip(kodak, method), kodak, DISC) for method in ("fsmr", "fsmr-authors"))
    assert fast > authors - 0.3
    assert fast >= decibels(pillow, kodak, DISC) + 4


def test_the_pursuit_stops_just_short_of_its_linear_limit(texture):
    image = texture(50, 67)
    for work in (
        lambda method: resample.rotate(image, 12, method),
        lambda method: resample.resize(image, (21, 90), method),
    ):
        assert 1e-6 < np.abs(work("fsmr") - work("fsmr-linear")).max() < 1 / 255


@pytest.mark.parametrize("method", ["fsmr", "plane-wave"])
@pytest.mark.parametrize("unit", [2.0**-20, 4096.0])
def test_units_change_nothing(method, unit, texture):
    image = texture(20, 24)
    np.testing.assert_allclose(
        resample.rotate(image * unit, 12, method) / unit, resample.rotate(image, 12, method), atol=1e-6
    )


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_fill_beats_griddata(kodak, decibels, share):
    known, grid = np.random.default_rng(0).random((160, 160)) < share, tuple(np.indices((160, 160)))
    nearest, *modes = (
        griddata(np.argwhere(known), kodak[:, known].T * 1.0, grid, each) for each in ("nearest", "linear", "cubic")
    )
    peers = [decibels(np.where(np.isnan(each), nearest, each).clip(0, 255).transpose(2, 0, 1), kodak) for each in modes]
    assert decibels(resample.fill(kodak * known, known), kodak) >= max(peers) + 1.5


@pytest.mark.parametrize("method", ["plane-wave", "fsmr"])
def test_fill_recovers_a_wave_and_keeps_known_pixels(method):
    rows, columns = np.indices((45, 38))
    truth, known = 1e6 + np.sin(0.6 * rows - 0.4 * columns), np.random.default_rng(0).random((45, 38)) < 0.5
    result = resample.fill(np.where(known, truth, np.nan), known, method)
    np.testing.assert_array_equal(result[known], truth[known])
    assert (result - truth)[4:-4, 4:-4].std() < 0.03


def test_wide_holes_and_lone_samples_are_filled():
    ramp, known = np.float32(np.indices((90, 120)).sum(0) / 210), np.ones((90, 120), bool)
    known[20:70, 25:95] = False
    assert np.abs(resample.fill(ramp * known, known) - ramp).max() < 0.1
    np.testing.assert_array_equal(resample.fill(ramp, known | True), ramp)
    np.testing.assert_allclose(resample.fill(ramp, ramp == ramp.max()), ramp.max())
    np.testing.assert_allclose(resample.to_grid([[3.2, 4.1]], np.array([7]), (50, 70)), 7)


def test_each_image_may_have_its_own_mask(texture):
    images, known = texture(2, 3, 17, 22), np.random.default_rng(0).random((2, 3, 17, 22)) < 0.5
    settings = resample.Pursuit(iterations=10)
    for mask in known, known[:, :1], known[0], known[0, 0]:
        planes = zip(images.reshape(6, 17, 22), np.broadcast_to(mask, images.shape).reshape(6, 17, 22), strict=True)
        expected = np.reshape([resample.fill(*each, settings) for each in planes], images.shape)
        np.testing.assert_allclose(resample.fill(images, mask, settings), expected, atol=1e-5)


def test_points_on_pixels_equal_a_mask(texture):
    images, known = texture(2, 24, 32), np.random.default_rng(0).random((24, 32)) < 0.6
    settings = resample.Pursuit(iterations=10)
    gridded = resample.to_grid(np.argwhere(known), images[:, known], (24, 32), settings)
    np.testing.assert_allclose(gridded[:, ~known], resample.fill(images, known, settings)[:, ~known], atol=1e-5)


def test_to_grid_copes_with_uneven_density():
    generator = np.random.default_rng(0)
    points = np.vstack([generator.uniform(-3, 66, (500, 2)), generator.normal(20, 2, (3000, 2)), [[1e30, -1e12]]])
    result = resample.to_grid(points, np.sin(points[:, 0] / 9 + points[:, 1] / 14), (64, 60))
    rows, columns = np.indices((64, 60))
    assert (result - np.sin(rows / 9 + columns / 14)).std() < 0.05


def test_crowded_noisy_points_average_out():
    generator = np.random.default_rng(0)
    points = generator.uniform(-0.5, 11.5, (200_000, 2))
    result = resample.to_grid(points, np.sin(points[:, 1] / 2) + generator.normal(0, 0.2, len(points)), (12, 12))
    assert np.abs(result - np.sin(np.arange(12) / 2)).max() < 0.05


@pytest.mark.parametrize("waves", ["plane", "cosine"])
@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_mesh_kernels_equal_pytorch(waves, backend, texture, request):
    device = request.getfixturevalue("triton_device") if backend == "triton" else "cpu"
    images, known = torch.from_numpy(texture(2, 9, 14)), np.random.default_rng(0).random((9, 14)) < 0.7
    settings = resample.Pursuit(waves=waves, iterations=12, tolerance=2)
    with use_backend("torch"):
        expected = resample.fill(images, known, settings)
    with use_backend(backend):
        torch.testing.assert_close(resample.fill(images.to(device), known, settings).cpu(), expected)


IMAGES, KNOWN = np.zeros((2, 8, 8)), np.eye(8, dtype=bool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: resample.fill(IMAGES, KNOWN & False), "no pixel as known"),
        (lambda: resample.fill(IMAGES, np.stack([KNOWN, KNOWN & False])), "for image 1"),
        (lambda: resample.fill(IMAGES, KNOWN[:5]), "broadcasts"),
        (lambda: resample.fill(IMAGES, KNOWN + 0.5), "boolean"),
        (lambda: resample.fill(IMAGES + np.nan, KNOWN), "known pixels"),
        (lambda: resample.fill(IMAGES, KNOWN, "bicubic"), "plane-wave"),
        (lambda: resample.to_grid([[np.nan, 1]], np.ones(1), (8, 8)), "NaN"),
        (lambda: resample.to_grid([[50, 1]], np.ones(1), (8, 8)), "None of the 1 points"),
        (lambda: resample.to_grid(np.zeros((0, 2)), np.ones(0), (8, 8)), "None of the 0 points"),
        (lambda: resample.to_grid(np.ones((5, 2)), np.ones((5, 3)), (8, 8)), "channels first"),
        (lambda: resample.to_grid([[1, 1]], np.ones(1), (10**6, 10**6)), "limit"),
        (lambda: resample.Pursuit(block=7), "even number"),
        (lambda: resample.Pursuit(gain=0.9), "diverge"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
