"""The frames of one capture, read on demand, in the camera's own counts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskscope.core.errors import InputError
from taskscope.io.arrays import ARRAY_SUFFIXES, Arrays, StoredArray, open_arrays
from taskscope.io.decoding import TIFF_SIGNATURES, tiff_picture
from taskscope.io.guards import MAX_FRAMES, MAX_PIXELS, AnyPath, existing, reading, require_at_most
from taskscope.io.images import decode_file, find_images
from taskscope.kernels.threads import run_in_parallel

_ALL = slice(None)


@dataclass(frozen=True)
class Stack:
    """Frames of one size and number type. It can be pickled, and read from several threads."""

    names: list[str]
    shape: tuple[int, int, int, int]
    """(frames, channels, height, width)."""
    dtype: np.dtype[Any]
    read_part: Callable[[int, slice, slice], NDArray[Any]]
    """Gives the (C, rows, columns) part of one frame."""
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, frames: Iterable[int] | None = None, rows: slice = _ALL, columns: slice = _ALL) -> NDArray[Any]:
        """(frames, channels, rows, columns) of the stored values, unscaled. NaN and infinity are refused."""
        wanted = list(range(len(self)) if frames is None else frames)
        size = len(range(self.shape[2])[rows]), len(range(self.shape[3])[columns])
        values = np.empty((len(wanted), self.shape[1], *size), self.dtype)

        def fill(start: int, stop: int) -> None:
            for place in range(start, stop):
                values[place] = self.read_part(wanted[place], rows, columns)
                if self.dtype.kind == "f" and not np.isfinite(values[place]).all():
                    raise InputError(f"{self.names[wanted[place]]} holds NaN or infinite values. Replace them.")

        run_in_parallel(fill, len(wanted))
        return values


def open_stack(path: AnyPath, *, key: str | None = None, frame_count: int | None = None) -> Stack:
    """Open a folder of images in natural order, a multi-page TIFF, one image, or a 3-D array in an array file.

    `key` names the array where there are several. Frames lie along its first axis, or in MATLAB its last, unless
    only the other of the two has the length `frame_count`.
    """
    source = existing(path).absolute()
    if source.is_file() and source.suffix.lower() in ARRAY_SUFFIXES:
        stack = _array_stack(open_arrays(source), key, frame_count)
    else:
        files, notes = find_images(source) if source.is_dir() else ([source], [])
        stack = _tiff_stack(files[0]) if len(files) == 1 and _is_tiff(files[0]) else _file_stack(files)
        stack.notes.extend(notes)
    require_at_most(len(stack), MAX_FRAMES, source, "frames")
    return stack


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in TIFF_SIGNATURES


def _file_stack(files: list[Path]) -> Stack:
    first = decode_file(files[0]).opaque()
    read_part = partial(_read_file, files, first.shape, first.dtype)
    return Stack([str(file) for file in files], (len(files), *first.shape), first.dtype, read_part)


def _read_file(
    files: list[Path], shape: tuple[int, ...], dtype: np.dtype[Any], frame: int, rows: slice, columns: slice
) -> NDArray[Any]:
    pixels = decode_file(files[frame]).opaque()
    _require_alike(files[frame], pixels.shape, pixels.dtype, files[0].name, shape, dtype)
    return pixels[:, rows, columns]


def _require_alike(
    name: object, shape: tuple[int, ...], dtype: Any, first: str, first_shape: tuple[int, ...], first_dtype: Any
) -> None:
    def described(shape: tuple[int, ...], dtype: Any) -> str:
        return f"{shape[1]} x {shape[2]} pixels of {shape[0]}-channel {dtype}"

    if (shape, dtype) != (first_shape, first_dtype):
        raise InputError(
            f"The frames differ in size or type: {name} has {described(shape, dtype)}, but {first} has "
            f"{described(first_shape, first_dtype)}. Keep only the frames of one capture together."
        )


def _tiff_stack(path: Path) -> Stack:
    import tifffile

    with reading(path, "a TIFF stack"), tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        require_at_most(page.imagelength * page.imagewidth, MAX_PIXELS, path, "pixels in a frame")
        first = tiff_picture(page.asarray(), page.axes, page).opaque()
        count, promised = len(tiff.pages), (tiff.imagej_metadata or {}).get("images", series.size // page.size)
        if count == 1 < promised and series.dataoffset is not None and series.size == promised * page.size:
            # Past 4 GB, ImageJ describes only the first frame, and the others follow it.
            stored = np.dtype(tiff.byteorder + first.dtype.char)
            layout = partial(np.memmap, path, stored, "r", series.dataoffset, (promised, *page.shape))
            read_part, count = partial(_read_mapped, layout), promised
        elif count < promised:
            raise InputError(f"{path} is truncated: it has {count:,} of its {promised:,} frames. Copy it again.")
        else:
            require_at_most(count, MAX_FRAMES, path, "frames")
            offsets = [other.offset for other in tiff.pages if not other.keyframe.is_reduced]
            read_part, count = partial(_read_page, path, offsets, first.shape, first.dtype), len(offsets)
    names = [f"Frame {frame + 1} of {path}" for frame in range(count)]
    return Stack(names, (count, *first.shape), first.dtype, read_part)


def _read_mapped(layout: Callable[[], NDArray[Any]], frame: int, rows: slice, columns: slice) -> NDArray[Any]:
    return np.atleast_3d(layout()[frame, rows, columns]).transpose(2, 0, 1)


def _read_page(
    path: Path,
    offsets: list[int],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    frame: int,
    rows: slice,
    columns: slice,
) -> NDArray[Any]:
    import tifffile

    name = f"frame {frame + 1} of {path}"
    with reading(name, "an image"), tifffile.TiffFile(path) as tiff:
        tiff.filehandle.seek(offsets[frame])
        page = tifffile.TiffPage(tiff, index=frame)
        require_at_most(page.imagelength * page.imagewidth, MAX_PIXELS, name, "pixels")
        pixels = tiff_picture(page.asarray(maxworkers=1), page.axes, page).opaque()
    _require_alike(name, pixels.shape, pixels.dtype, "the first", shape, dtype)
    return pixels[:, rows, columns]


def _array_stack(arrays: Arrays, key: str | None, frame_count: int | None) -> Stack:
    stacks = [array for array in arrays.values() if array.ndim == 3] or list(arrays.values())
    if key is None and len(stacks) != 1:
        raise InputError(f"It is unclear which array of {arrays.path} holds the frames: {arrays.contents()}. Name one.")
    array = arrays.require(key) if key else stacks[0]
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or 0 in array.shape:
        raise InputError(f"{array} is {array.dtype} of shape {array.shape}, but frames are real, (frames, H, W).")
    frames_last = arrays.is_matlab
    if array.shape[0] != array.shape[-1] and frame_count in (array.shape[0], array.shape[-1]):
        frames_last = array.shape[-1] == frame_count
    count, height, width = (1, *array.shape) if array.ndim == 2 else np.roll(array.shape, int(frames_last)).tolist()
    require_at_most(count, MAX_FRAMES, array, "frames")
    require_at_most(height * width, MAX_PIXELS, array, "pixels in a frame")
    names = [f"Frame {frame + 1} of {array}" for frame in range(count)]
    return Stack(names, (count, 1, height, width), array.dtype, partial(_read_array, array, frames_last))


def _read_array(array: StoredArray, frames_last: bool, frame: int, rows: slice, columns: slice) -> NDArray[Any]:
    if array.ndim == 2:
        return array[rows, columns][None]
    return (array[rows, columns, frame] if frames_last else array[frame, rows, columns])[None]
