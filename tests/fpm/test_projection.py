import numpy as np
import pytest
import torch
from skimage import color, data, transform

from taskscope import fpm
from taskscope.kernels.backend import use_backend

SCOPE = fpm.Microscope(wavelength_um=0.63, na=0.1, pixel_um=2.76, leds=fpm.led_grid(15, pitch_mm=4, height_mm=90))
SMALL = fpm.Microscope(wavelength_um=0.63, na=0.1, pixel_um=2.76, leds=fpm.led_grid(5, pitch_mm=4, height_mm=90))


def sample(*shape):
    amplitude, phase = (transform.resize(x, shape) for x in (data.camera(), color.rgb2gray(data.astronaut())))
    return (0.2 + 0.8 * amplitude) * np.exp(1j * (phase - 0.5))


def psnr_db(field, truth):
    return -10 * np.log10(np.mean((abs(field) - abs(truth)) ** 2))


def test_reference_work_on_whole_bins_and_exact_angles_in_one_batch():
    truth = sample(256, 256)
    frames = np.stack([fpm.simulate(truth, SCOPE, whole_bins=whole_bins).frames for whole_bins in (True, False)])
    result = fpm.reconstruct(fpm.Capture(frames, SCOPE), method="projection", iterations=10, upsample=4)
    for field, history in zip(result.field, result.history, strict=True):
        assert psnr_db(field, truth) > 40.5
        ratio = field / truth
        assert np.angle(ratio / ratio.mean()).std() < 0.04
        assert history[-1] < history[0] / 100


@pytest.mark.parametrize("shape", [(16, 16), (15, 28), (37, 22)])
def test_equals_the_equations_in_numpy(shape):
    fine = 4 * np.array(shape)
    frames = fpm.simulate(sample(*fine), SMALL, whole_bins=True).frames.astype(np.float64)
    bins = np.meshgrid(*(np.fft.fftfreq(side, 1 / side).round().astype(int) for side in shape), indexing="ij")
    pupil = np.hypot(bins[0] / shape[0], bins[1] / shape[1]) <= 0.1 / 0.63 * 2.76
    spectrum, history = np.zeros(fine, complex), np.zeros(3)
    spectrum[*bins] = np.fft.fft2(np.sqrt(frames[12]), norm="forward")
    for index in range(3):
        for led in SMALL.leds.centre_outwards():
            row, column = SMALL.shifts(shape)[led].round().astype(int)
            window = bins[0] + row, bins[1] + column
            field = np.fft.ifft2(spectrum[window] * pupil, norm="forward")
            replaced = np.fft.fft2(np.sqrt(frames[led]) * field / abs(field), norm="forward")
            spectrum[window] = np.where(pupil, replaced, spectrum[window])
            history[index] += ((abs(field) - np.sqrt(frames[led])) ** 2).sum() / frames.sum()
    result = fpm.reconstruct(fpm.Capture(frames, SMALL), method="projection", iterations=3, upsample=4)
    np.testing.assert_allclose(result.field, np.fft.ifft2(spectrum, norm="forward"), atol=1e-4)
    np.testing.assert_allclose(result.history, history, rtol=1e-2)
    np.testing.assert_array_equal(result.pupil, np.fft.fftshift(pupil))


def test_batch_equals_loop_on_any_thread_count_and_equals_pytorch():
    objects = np.stack([np.roll(sample(96, 128), 9 * index, 1) for index in range(10)]).reshape(5, 2, 96, 128)
    capture = fpm.simulate(objects, SMALL)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fields = fpm.reconstruct(capture, method="projection").field
    finally:
        torch.set_num_threads(before)
    alone = fpm.Capture(capture.frames[3, 1], SMALL)
    np.testing.assert_allclose(fpm.reconstruct(alone, method="projection").field, fields[3, 1], atol=1e-6)
    with use_backend("torch"):
        np.testing.assert_allclose(fpm.reconstruct(alone, method="projection").field, fields[3, 1], atol=1e-4)


def test_multiplexed_leds_recover_what_single_ones_do():
    truth, leds = sample(64, 64), fpm.led_grid(7, pitch_mm=4, height_mm=90, order="spiral")
    patterns = np.eye(49)[:37]
    patterns[25:, 37:] = 0.7 * np.eye(12)
    single, multiplexed, fewer = (
        fpm.reconstruct(fpm.simulate(truth, fpm.Microscope(0.63, 0.1, 2.76, lit)), "projection", 20).field
        for lit in (leds, fpm.Leds(leds.positions_mm, 90, patterns), fpm.Leds(leds.positions_mm[:37], 90))
    )
    assert psnr_db(multiplexed, single) > psnr_db(fewer, single) + 6


def test_black_frames_give_a_black_object():
    result = fpm.reconstruct(fpm.Capture(np.zeros((25, 8, 8)), SMALL), method="projection")
    assert not result.field.any()
    assert np.isfinite(result.history).all()
