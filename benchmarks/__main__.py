"""Time features beside their peers, and print the rows of the table in docs/performance.md.

Each file here offers `cpu()`, `gpu()` or both, which yield `Row`s.
"""

import argparse
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path

# The libraries read these when they are imported.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")

from benchmarks.harness import Row

NAMES = sorted({path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"harness"})


def duration(seconds: float) -> str:
    unit, scale = next((unit, scale) for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)) if seconds * scale >= 1)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def markdown(row: Row) -> str:
    ratio = row.baseline_seconds / row.seconds
    target = "" if row.target is None else f"{row.target:g}x" + ("" if ratio >= row.target else ", **missed**")
    speed_up = f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x"
    cells = row.work, duration(row.seconds), f"{row.baseline}: {duration(row.baseline_seconds)}", speed_up, target
    return f"| {' | '.join(cells)} | {row.check} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--gpu", action="store_true", help="check and time the GPU paths instead of the CPU's")
    options = parser.parse_args()
    print("| work | taskscope | baseline | speed-up | target | check |\n|---|---|---|---|---|---|")
    failed = False
    for name in options.names:
        try:
            for row in getattr(import_module(f"benchmarks.{name}"), "gpu" if options.gpu else "cpu", list)():
                print(markdown(row), flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
