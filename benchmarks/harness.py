"""Timing, result rows, and the peers' environments."""

import json
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).parent
PEERS = HERE.parent / ".peers"
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"], "1")


@dataclass(frozen=True)
class Row:
    """One piece of work, timed by us and by a baseline in the same run."""

    work: str
    seconds: float
    baseline: str
    baseline_seconds: float
    target: float | None = None
    """The speed-up that we aim for."""
    check: str = ""
    """What shows that both did the same job, such as an error or a PSNR."""


def seconds(work: Callable[[], object], *, repeats: int = 5, warm_up: bool = True) -> float:
    """The shortest wall time of `work`. Short calls are timed in runs of at least 20 ms."""

    def once(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    if warm_up:
        once(1)
    first = once(1)
    return min([first, *(once(max(1, int(0.02 / first))) for _ in range(repeats - 1))])


def real_data() -> Path:
    if "TASKSCOPE_TEST_DATA" not in os.environ:
        sys.exit("This benchmark reads real data: set TASKSCOPE_TEST_DATA to its folder.")
    return Path(os.environ["TASKSCOPE_TEST_DATA"])


def use_peers(name: str) -> None:
    """Make the packages of `peers/<name>.txt` importable, installed apart from the product's environment.

    They are installed without their dependencies, so that they run on our PyTorch and NumPy: list what else they need.
    """
    folder = PEERS / f"{name}-{sysconfig.get_python_version()}"
    if not folder.exists():
        _install(sys.executable, name, "--no-deps", "--target", folder)
    sys.path.append(str(folder))


def run_peer(name: str, script: str, *arguments: object, python: str) -> Any:
    """Run `peers/<script>` on one thread, in an environment of its own, and return the JSON that it prints last."""
    interpreter = PEERS / name / "bin" / "python"
    if not interpreter.exists():
        subprocess.run([python, "-m", "venv", PEERS / name], check=True)
    _install(interpreter, name)
    command = [interpreter, HERE / "peers" / script, *map(str, arguments)]
    finished = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | ONE_THREAD)
    return json.loads(finished.stdout.splitlines()[-1])


def _install(interpreter: str | Path, name: str, *options: str | Path) -> None:
    requirements = HERE / "peers" / f"{name}.txt"
    subprocess.run([interpreter, "-m", "pip", "install", "--quiet", "-r", requirements, *options], check=True)
