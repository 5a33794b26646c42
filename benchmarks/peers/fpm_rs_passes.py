"""Time fpm-rs on the frames in an .npz file, save its object there as .npy, and print the seconds taken."""

import json
import sys
import time
from pathlib import Path

import fpm_rs
import numpy as np

path, algorithm, passes = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
work = np.load(path)
frames = work["frames"].astype(np.float64)
shape = frames.shape[1:]
optics = fpm_rs.Optics(work["wavelength_um"] * 1e-6, float(work["na"]), 1.0, work["pixel_um"] * 1e-6)
# It takes (x, y) wave vectors in radians per metre.
lights = fpm_rs.KVectorList(np.ascontiguousarray(2e6 * np.pi * work["frequencies_per_um"][:, ::-1]))
model = fpm_rs.compile_model(optics, lights, shape, (4 * shape[0], 4 * shape[1]))
problem = fpm_rs.ReconstructionProblem(frames, model)
solver = getattr(fpm_rs, algorithm)(iterations=passes)
results = [solver.run(problem) for _ in range(3 if shape[0] <= 32 else 1)]
np.save(path.with_suffix(".npy"), results[0].object)
start = time.perf_counter()
fpm_rs.simulate(model, results[0].object)
simulation = time.perf_counter() - start
print(
    json.dumps({"pass": min(result.runtime.elapsed_seconds for result in results) / passes, "simulation": simulation})
)
