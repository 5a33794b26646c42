import numpy as np
import pytest
import torch
from scipy import stats

from taskscope.core.arrays import as_float, require_finite
from taskscope.core.errors import InputError
from taskscope.core.noise import Noise, detect


def test_a_sample_draws_the_same_in_any_batch():
    like = torch.zeros(6, 5)
    whole = Noise(3).normal(like)
    assert torch.equal(Noise(3)[2:5].normal(like[2:5]), whole[2:5])
    assert torch.equal(Noise(3, [4, 0]).normal(like[:2]), whole[[4, 0]])
    assert not torch.equal(Noise(3).stream("other").normal(like), whole)


def test_a_detector_adds_shot_and_read_noise():
    readings = detect(torch.full((4, 20_000), 0.5), Noise(), photons_per_unit=100, read_noise_electrons=5)
    assert readings.mean() == pytest.approx(0.5, rel=0.01)
    assert readings.var() == pytest.approx((50 + 5**2) / 100**2, rel=0.02)


def test_any_numpy_layout_becomes_floats():
    values = np.broadcast_to(np.array([0, 65535], ">u2")[::-1], (2, 2))
    assert as_float(values).tolist() == [[1, 0], [1, 0]]
    with pytest.raises(InputError, match=r"1 NaN or infinite values in the frames, the first at index \(1,\)"):
        require_finite(torch.tensor([0, torch.nan]), "the frames")


@pytest.mark.parametrize("mean", [0, 0.05, 3, 9.9, 10, 400])
def test_counts_follow_poissons_law_and_barely_feel_rounding(mean):
    means = torch.full((2, 50_000), float(mean))
    counts = Noise().poisson(means)
    levels, frequencies = counts.unique(return_counts=True)
    np.testing.assert_allclose(frequencies.cumsum(0) / counts.numel(), stats.poisson.cdf(levels, mean), atol=0.005)
    assert (Noise().poisson(means * (1 + 1e-6)) - counts).abs().mean() < 1e-3
