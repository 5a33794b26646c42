import subprocess
import sys

import pytest
import torch

COMMANDS = ["demo", "study", "predict", "compare", "fpm", "single-pixel", "scattering", "resample"]


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy():
    output = run_python(f"""
import contextlib, sys
from taskscope.cli.main import main
for command in [[]] + [[name] for name in {COMMANDS}]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(sorted({{"torch", "numba", "pandas", "matplotlib", "scipy"}} & set(sys.modules)))
""")
    assert [name for name in COMMANDS if f"Usage: taskscope {name}" not in output] == []
    assert output.endswith("[]\n")


def test_importing_changes_no_global_state():
    output = run_python("""
import os, numpy, torch, PIL.Image
def state():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(), dict(os.environ),
            numpy.geterr(), numpy.random.get_state()[1].tolist(), PIL.Image.MAX_IMAGE_PIXELS, torch.is_grad_enabled())
before = state()
from taskscope import fpm, metrics, resample, scattering, singlepixel, study
study.run
print(state() == before)
""")
    assert output == "True\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_a_missing_gpu_is_one_clear_message(cli, tmp_path):
    finished = cli("demo", "-o", tmp_path, "--device", "cuda")
    assert finished.code == 2
    assert finished.stderr.startswith("Error: The device is 'cuda', but PyTorch finds no CUDA GPU")
    assert finished.stderr.count("\n") == 1
