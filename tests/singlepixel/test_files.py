import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from taskscope import singlepixel
from taskscope.core.errors import InputError
from taskscope.singlepixel import MirrorDevice, export_patterns, read_run

SAMPLES = Path(__file__).parent / "samples"
SHOWN = singlepixel.patterns(16)


@pytest.fixture(scope="module")
def run(scenes):
    return singlepixel.simulate(scenes(1, 16)[0].astype(float), SHOWN, photons=1e9).values.round(4) + 0.5


def lines(rows, separator):
    return "\r\n".join(separator.join(map(str, row)) for row in rows)


TEXTS = {
    "row with decimal commas": lambda run: lines([run], "\t").replace(".", ","),
    "column with decimal commas": lambda run: lines(run[:, None], "").replace(".", ","),
    "row of CSV": lambda run: lines([run], ","),
    "title and header": lambda run: "\ufeffRun 7\n\nvolts\n" + lines(run[:, None], ""),
    "pairs in two columns": lambda run: "pattern;complement\n" + lines(run.reshape(-1, 2), ";").replace(".", ","),
    "pairs in two rows": lambda run: lines(run.reshape(-1, 2).T, " "),
    "times first": lambda run: "t,v\n" + lines(np.c_[np.arange(512) / 8, run], ","),
    "complement first": lambda run: "off,on\n" + lines(run.reshape(-1, 2)[:, ::-1], ","),
    "negative detector": lambda run: lines(-run[:, None], ""),
    "index and pairs": lambda run: lines(np.c_[np.arange(256), run.reshape(-1, 2)], ","),
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_as_instruments_write_it(form, run, tmp_path):
    (tmp_path / "run.txt").write_bytes(TEXTS[form](run).encode())
    readings = read_run(tmp_path / "run.txt", SHOWN).readings
    assert readings.paired
    np.testing.assert_array_equal(readings.values, run)


def test_matlab_arrays_and_named_columns(run, tmp_path):
    savemat(tmp_path / "one.mat", {"signal": run[:, None], "rate": 5.0})
    savemat(tmp_path / "two.mat", {"signal": run, "other": run[::-1]})
    (tmp_path / "run.csv").write_text("temperature,Signal\n" + lines(np.c_[run[::-1], run], ","))
    for name, key in [("one.mat", None), ("two.mat", "signal"), ("run.csv", "signal")]:
        np.testing.assert_array_equal(read_run(tmp_path / name, SHOWN, key=key).readings.values, run)
    with pytest.raises(InputError, match="--key"):
        read_run(tmp_path / "two.mat", SHOWN)


@given(
    channels=st.sampled_from([1, 2, 3, 300]),
    count=st.integers(70, 256),
    paired=st.booleans(),
    turned=st.booleans(),
    seed=st.integers(0, 99),
)
def test_layout_and_time_axis_are_found(channels, count, paired, turned, seed, scenes, tmp_path_factory):
    bands = np.linspace(1, 2, channels)[:, None, None] * scenes(1, 16, seed=seed)
    values = singlepixel.simulate(bands, SHOWN[:count], photons=1e7, seed=seed).values
    values = values if paired else values[:, ::2] - values[:, 1::2]
    if values.shape[1] != channels:
        np.save(path := tmp_path_factory.getbasetemp() / "run.npy", values.T if turned else values)
        readings = read_run(path, SHOWN).readings
        assert readings.paired == paired
        np.testing.assert_array_equal(readings.values, values.squeeze())


def test_readings_without_complements_are_not_taken_for_pairs(scenes, tmp_path):
    image = scenes(1, 16)[0]
    np.save(tmp_path / "lit.npy", singlepixel.simulate(image, SHOWN).values[::2] + 3)
    with pytest.raises(InputError, match="--layout"):
        read_run(tmp_path / "lit.npy", SHOWN)
    readings = read_run(tmp_path / "lit.npy", SHOWN, layout="lit", dark=3).readings
    np.testing.assert_allclose(singlepixel.reconstruct(readings).image, image, atol=1e-4)


def read_frames(folder, kind, shape):
    if kind == "tiff":
        return tifffile.imread(folder / "patterns.tif")
    if kind == "bits":
        rows = np.fromfile(folder / "patterns.bin", np.uint8).reshape(-1, shape[0], -(-shape[1] // 8))
        return 255 * np.unpackbits(rows, axis=-1, count=shape[1])
    pictures = np.stack([np.asarray(Image.open(file)) for file in sorted(folder.glob("frames/*.png"))])
    if kind == "png":
        return pictures
    planes = np.unpackbits(pictures[..., [1, 2, 0]], axis=-1, bitorder="little")
    return 255 * planes.transpose(0, 3, 1, 2).reshape(-1, *shape)


@pytest.mark.parametrize("kind", ["png", "tiff", "bits", "rgb24"])
def test_exported_frames_are_scaled_centred_and_complemented(kind, tmp_path):
    patterns = singlepixel.patterns((14, 20), "scrambled", 0.9)
    summary = export_patterns(patterns, tmp_path, MirrorDevice(format=kind, shape=(47, 75), plane_order="gbr"))
    expected = np.zeros((504, 47, 75), np.uint8)
    for half, lit in enumerate([patterns.frames(), ~patterns.frames()]):
        expected[half::2, 2:44, 7:67] = np.kron(lit, np.full((3, 3), 255))
    np.testing.assert_array_equal(read_frames(tmp_path, kind, (47, 75)), expected)
    assert (summary["scale"], summary["top"], summary["left"]) == (3, 2, 7)
    np.testing.assert_array_equal(singlepixel.load_patterns(tmp_path).frames(), patterns.frames())


def test_a_shorter_export_needs_force_and_leaves_no_old_frames(tmp_path):
    export_patterns(singlepixel.patterns(4), tmp_path)
    shorter, device = singlepixel.patterns(4, ratio=0.25), MirrorDevice(complements=False)
    with pytest.raises(InputError, match="--force"):
        export_patterns(shorter, tmp_path, device)
    export_patterns(shorter, tmp_path, device, force=True)
    np.testing.assert_array_equal(read_frames(tmp_path, "png", (4, 4)), 255 * shorter.frames())


def test_export_streams(tmp_path):
    patterns = singlepixel.patterns(256, ratio=0.05)
    tracemalloc.start()
    export_patterns(patterns, tmp_path, MirrorDevice(format="bits"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(patterns) * patterns.pixels / 8


def test_impossible_exports_are_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="device has 10 x 20"):
        export_patterns(SHOWN, tmp_path / "out", MirrorDevice(shape=(20, 10)))
    with pytest.raises(InputError, match="GB free"):
        export_patterns(singlepixel.patterns(1024), tmp_path / "out", MirrorDevice(format="tiff", scale=16))
    assert not list(tmp_path.iterdir())


def test_the_stored_samples_open():
    patterns, prior = singlepixel.load_patterns(SAMPLES), singlepixel.load_prior(SAMPLES)
    image = singlepixel.reconstruct(read_run(SAMPLES / "readings.csv", patterns).readings, prior=prior).image
    np.testing.assert_allclose(image, np.arange(24).reshape(4, 6), atol=1e-3)
    assert (prior.covariance.shape, prior.density.shape) == ((11, 11), (8, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"kind": "other"}, "not a manifest"),
        ({"count": 5}, "count is 5"),
        ({"height": 2}, "doesn't match itself"),
        ({"scramble": [0] * 24}, "each pixel number"),
        ({"u": None}, "can't be read"),
    ],
)
def test_a_changed_manifest_is_refused(change, message, tmp_path):
    (tmp_path / "patterns.json").write_text(json.dumps(json.loads((SAMPLES / "patterns.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        singlepixel.load_patterns(tmp_path)
