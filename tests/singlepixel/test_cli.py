import json
import runpy
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from taskscope import singlepixel

EXAMPLE = Path(__file__).parents[2] / "examples" / "papers" / "single_pixel_kde.py"


@pytest.fixture
def command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(words, *more, code=0):
        finished = cli("single-pixel", *words.split(), *more, "--json")
        assert finished.code == code, finished.stderr
        return finished.stderr if code else json.loads(finished.stdout)

    return run


@pytest.mark.parametrize("source", ["folder", "tiles.npz", "patch_camelyon.h5"])
def test_fit_reads_each_source(source, command, scenes):
    tiles = (scenes(18, 24).reshape(6, 3, 24, 24) * 255).astype(np.uint8)
    np.savez("tiles.npz", tiles=tiles.transpose(0, 2, 3, 1), slide=np.arange(6))
    with h5py.File("patch_camelyon.h5", "w") as file:
        file["x"] = tiles.transpose(0, 2, 3, 1)
    Path("folder").mkdir()
    for index, tile in enumerate(tiles):
        Image.fromarray(tile.transpose(1, 2, 0)).save(f"folder/{index}.png")
    Image.new("RGB", (1, 1)).save("folder/dot.png")
    summary = command(f"fit {source} --order kde-top -o fit")
    assert (summary["tiles"], summary["patterns"]) == (18, 115)
    assert any("Skipped 1 picture" in note for note in summary["notes"]) == (source == "folder")
    np.testing.assert_allclose(
        singlepixel.load_prior("fit").covariance, singlepixel.fit_prior(tiles).covariance, atol=1e-7
    )


def test_from_training_pictures_through_a_bench_to_an_image(command, scenes, psnr):
    np.save("tiles.npy", scenes(10, 48))
    command("fit tiles.npy --size 24x20 --ratio 0.5 -o fit")
    command("patterns --manifest fit --format tiff --mirrors 64x40 -o frames")
    sample = scenes(1, 20, 24, seed=5)[0]
    field = np.pad(np.kron(sample, np.ones((2, 2))), [(0, 0), (8, 8)], constant_values=1)
    np.savetxt("run.txt", (tifffile.imread("frames/patterns.tif") / 255 * field).sum((1, 2)) / 4 + 7)
    summary = command("reconstruct run.txt --manifest frames --prior fit --pixel-um 0.5 -o out")
    assert (summary["patterns"], summary["converged"], summary["warnings"]) == (240, True, [])
    with tifffile.TiffFile("out/image.tif") as file:
        assert psnr(file.asarray(), sample) > 24
        assert file.pages[0].resolution == (2, 2)

    np.savetxt("short.txt", np.loadtxt("run.txt")[:201])
    assert "stopped early" in command("reconstruct short.txt --manifest frames -o short")["warnings"][0]
    assert command("reconstruct run.txt --manifest frames --ratio 0.2083 -o first")["patterns"] == 100
    np.testing.assert_array_equal(tifffile.imread("short/image.tif"), tifffile.imread("first/image.tif"))
    assert "--force" in command("reconstruct run.txt --manifest frames -o first", code=2)


def test_a_colour_picture_goes_there_and_back(command, scenes):
    pixels = (scenes(3, 10, 14) * 255).astype(np.uint8)
    Image.fromarray(pixels.transpose(1, 2, 0)).save("sample.png")
    command("simulate sample.png --order scrambled --seed 4 -o run")
    command("reconstruct run -o out")
    np.testing.assert_allclose(tifffile.imread("out/image.tif"), pixels / 255, atol=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reconstruct run.txt --size 4 --order zigzag", "more readings than patterns: 128 readings"),
        ("reconstruct run.txt --manifest few.json", "run.txt doesn't match the patterns"),
        ("reconstruct run.txt --manifest few.json --size 16", "few.json doesn't match the options"),
        ("reconstruct run.txt --manifest few.json --order natural", "few.json doesn't match the options"),
        ("reconstruct bad.txt --size 8 --order zigzag", "line 3, column 2: 'oops'"),
        ("reconstruct run.txt --size 8 --order zigzag --ratio 1.5", "(0, 1]"),
        ("reconstruct run.txt --size 8 --order zigzag --ratio 0", "(0, 1]"),
        ("reconstruct run.txt --size 8", "both --size and --order"),
        ("reconstruct run.txt --size 8 --order kde", "needs a prior"),
        ("patterns --manifest few.json --ratio 0.9", "up to the ratio 0.25"),
        ("patterns --size 8by8", "WIDTHxHEIGHT"),
        ("patterns --size 8 --format gif", "'png', 'tiff', 'bits' or 'rgb24'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(words, message, command, scenes):
    np.savetxt("run.txt", singlepixel.simulate(scenes(1, 8)[0], singlepixel.patterns(8)).values)
    singlepixel.save_patterns("few.json", singlepixel.patterns(8, ratio=0.25))
    Path("bad.txt").write_text("2.0,0.1\n1.1,1.0\n0.9,oops\n1.2,0.9\n")
    assert message in command(f"{words} -o out", code=2)
    assert not Path("out").exists()


@pytest.mark.parametrize(("name", "dropouts"), [("usaf1_271125.txt", 4), ("ala1_181125.txt", 0)])
def test_real_runs_match_their_direct_inverse(name, dropouts, command, real_data, walsh):
    file = real_data / "single-pixel" / name
    first, second = np.array(file.read_text().replace(",", ".").split(), float).reshape(-1, 2).T
    spectrum = np.zeros((64, 64))
    walk = sorted(np.ndindex(64, 64), key=lambda pair: (sum(pair), pair[0] if sum(pair) % 2 else -pair[0]))
    spectrum[tuple(np.transpose(walk))] = first - second
    direct = walsh(64).T @ spectrum @ walsh(64) / 4096
    for ratio, likeness in [(0.2, 0.8), (1, 0.95)]:
        summary = command(f"reconstruct --size 64 --order zigzag --ratio {ratio} --force -o out", file)
        image = tifffile.imread("out/image.tif")
        assert np.corrcoef(image.ravel(), direct.ravel())[0, 1] > likeness
        assert image.mean() == pytest.approx(direct.mean(), rel=0.01)
    assert summary["dropouts"] == dropouts
    assert -0.4 < summary["drift"] < -0.2


def test_the_best_sampler_on_histology(real_data, psnr):
    data = np.load(real_data / "single-pixel" / "monuseg_tiles64.npz")
    grey = data["tiles"] @ np.float32([0.299, 0.587, 0.114]) / 255
    prior, test = singlepixel.fit_prior(grey[~data["is_val"]]), grey[data["is_val"]]
    readings = singlepixel.simulate(test, singlepixel.patterns(64, "greedy", 0.2, prior=prior))
    assert psnr(singlepixel.reconstruct(readings, "hybrid", prior=prior).image, test) >= 28.4


def test_the_papers_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--quick", "-o", str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "| `kde` |" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["acr.png", "chart.png"]
