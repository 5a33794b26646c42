"""What every method shares: errors, arrays, settings, noise, progress, the study step and solvers."""
