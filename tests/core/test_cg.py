import pytest
import torch

from taskscope.core.cg import conjugate_gradient
from taskscope.core.errors import ConvergenceError


def systems(dtype, count=3, size=12):
    generator = torch.Generator().manual_seed(0)
    factors = torch.randn(count, size, size, dtype=dtype, generator=generator)
    return factors @ factors.mH + torch.eye(size), torch.randn(count, size, 1, dtype=dtype, generator=generator)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("warm", [False, True])
def test_equals_a_direct_solve(dtype, warm):
    matrices, target = systems(dtype)
    solution = conjugate_gradient(matrices.matmul, target, start=target if warm else None, tolerance=1e-10)
    torch.testing.assert_close(solution.values, torch.linalg.solve(matrices, target))
    assert solution.converged.all()


def test_the_exact_preconditioner_needs_one_step():
    matrices, target = systems(torch.float64)
    solution = conjugate_gradient(matrices.matmul, target, preconditioner=matrices.inverse().matmul)
    assert solution.history.shape == (2, 3)


def test_batch_equals_loop_and_a_zero_target_gives_zero():
    matrices, target = systems(torch.float64)
    matrices[0] += 100 * torch.eye(12)
    target[2] = 0
    together = conjugate_gradient(matrices.matmul, target, tolerance=1e-2).values
    for index in range(3):
        alone = conjugate_gradient(matrices[index].matmul, target[index, None], tolerance=1e-2)
        torch.testing.assert_close(together[index], alone.values[0])
    assert not together[2].any()


def test_failure_is_never_silent():
    matrices, target = systems(torch.float64)
    assert not conjugate_gradient(matrices.matmul, target, max_iterations=2).converged.any()
    with pytest.raises(ConvergenceError):
        conjugate_gradient(lambda values: values * torch.nan, target)
