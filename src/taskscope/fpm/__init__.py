"""Fourier ptychographic microscopy."""
