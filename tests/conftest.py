import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from taskscope.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Test processes already fill the cores, and threads that wait by spinning would starve each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real captures and labelled sets, which the repository may not hold."""
    if "TASKSCOPE_TEST_DATA" not in os.environ:
        pytest.skip("TASKSCOPE_TEST_DATA is not set")
    return Path(os.environ["TASKSCOPE_TEST_DATA"])


@pytest.fixture(scope="session")
def triton_device():
    """Where Triton kernels run: the GPU, or the CPU through Triton's interpreter."""
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    """Run `taskscope` with the given arguments, in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Finished(stop.value.code or 0, *capsys.readouterr())

    return run
