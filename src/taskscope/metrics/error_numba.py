"""Squared error on the CPU, in one pass over pictures of any number type and with no copy of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskscope.kernels.jit import kernel
from taskscope.kernels.threads import run_in_parallel

_VALUES_PER_THREAD = 1 << 18


def squared_errors(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """The sum of squared differences along each row of two (N, values) arrays."""
    sums = np.empty(len(first))
    grain = max(1, _VALUES_PER_THREAD // first.shape[1])
    run_in_parallel(lambda start, stop: _sum_rows(first, second, start, stop, sums), len(sums), grain=grain)
    return sums


@kernel
def _sum_rows(first: NDArray[Any], second: NDArray[Any], start: int, stop: int, sums: NDArray[np.float64]) -> None:
    for row in range(start, stop):
        one, other = first[row], second[row]
        total = np.float64(0)
        for place in range(len(one)):
            difference = np.float64(one[place]) - np.float64(other[place])
            total += difference * difference
        sums[row] = total
