import torch

from taskscope.core.bicgstab import bicgstab, iterate


def test_each_system_stops_on_its_own_at_the_direct_solution():
    random = torch.randn(4, 21, 20, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
    matrices = torch.eye(20) + torch.tensor([0, 0.01, 0.1, torch.nan])[:, None, None] * random[:, 1:]
    sources, solution = random[:, 0], torch.zeros_like(random[:, 0])

    def iteration(vectors, active):
        return iterate(lambda x: torch.einsum("sij,sj->si", matrices[active], x), vectors, active)

    outcome = bicgstab(iteration, solution, sources.clone(), torch.full((4,), 1e-10, dtype=torch.float64), 50)
    assert outcome.converged.tolist() == [True, True, True, False]
    assert 1 == outcome.iterations[0] < outcome.iterations[1] < outcome.iterations[2]
    assert torch.allclose(solution[:3], torch.linalg.solve(matrices[:3], sources[:3]), atol=1e-9)
