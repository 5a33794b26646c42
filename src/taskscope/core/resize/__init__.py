"""Linear, antialiased resizing. For uint8 pictures it gives Pillow's pixels, bit for bit."""

from taskscope.core.resize.resizing import LINEAR_METHODS, resize

__all__ = ["LINEAR_METHODS", "resize"]
