"""Two-dimensional inverse scattering."""
