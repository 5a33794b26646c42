"""Hadamard single-pixel imaging."""
