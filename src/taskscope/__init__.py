"""Computational imaging judged by its task. Import a part by name: ``from taskscope import fpm, study``."""

__version__ = "0.1.0"
