"""From an image file to upright pixels. The format is told by the file's first bytes, never by its name."""

import math
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from taskscope.core.errors import InputError
from taskscope.io.guards import MAX_LOADED_BYTES, MAX_PIXELS, reading, require_at_most

if TYPE_CHECKING:
    import tifffile

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Pillow's readers are called directly: `Image.open` applies a global pixel limit, and knows formats that run programs.
_PILLOW_READERS = {b"\x89PNG": "Png", b"\xff\xd8": "Jpeg", b"GIF8": "Gif", b"BM": "Bmp", b"RIFF": "WebP", b"P": "Ppm"}
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25
_ARRAY_MODES = {"L", "LA", "RGB", "RGBA", "I;16", "I", "F"}


class Decoded(NamedTuple):
    """(C, H, W) pixels in the file's number type. Where there is an alpha channel, it is the last."""

    pixels: NDArray[Any]
    has_alpha: bool = False

    def opaque(self) -> NDArray[Any]:
        """The picture as a viewer shows it on a white page."""
        if not self.has_alpha:
            return self.pixels
        colour, alpha = self.pixels[:-1], self.pixels[-1]
        # Programs that don't use the channel fill it with one value, which may be zero.
        if alpha.min() == alpha.max():
            return colour
        white = np.float32(1 if colour.dtype.kind == "f" else np.iinfo(colour.dtype).max)
        blended = white + (colour - white) * (alpha / white)
        return (blended if colour.dtype.kind == "f" else np.rint(blended)).astype(colour.dtype)


def decode(file: IO[bytes], name: object) -> Decoded:
    """The one picture in an open file."""
    with reading(name, "an image"):
        start = file.read(32)
        file.seek(0)
        if start.startswith(TIFF_SIGNATURES):
            return _decode_tiff(file, name)
        for signature, reader in _PILLOW_READERS.items():
            if start.startswith(signature):
                image = getattr(import_module(f"PIL.{reader}ImagePlugin"), f"{reader}ImageFile")(file)
                require_at_most(math.prod(image.size), MAX_PIXELS, name, "pixels")
                is_deep_png = reader == "Png" and start[_PNG_DEPTH] == 16
                if is_deep_png and (start[_PNG_COLOUR_TYPE] or image.has_transparency_data):
                    return _decode_deep_png(file, image)
                return _decode_with_pillow(image)
    found = "is not a PNG, JPEG, TIFF, BMP, GIF, WebP or PNM image" if start else "is empty"
    raise InputError(f"{name} {found}. Convert it to one that is, such as PNG, or remove it.")


def _decode_with_pillow(image: Image.Image) -> Decoded:
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    is_wide_pnm = image.format == "PPM" and image.mode == "I"
    if image.mode not in _ARRAY_MODES or "transparency" in image.info:
        mode = "L" if image.mode in ("1", "L") else "RGB"
        image = image.convert(mode + "A" * image.has_transparency_data)
    pixels = np.asarray(image, np.uint16 if is_wide_pnm else None)
    return Decoded(_upright(np.atleast_3d(pixels).transpose(2, 0, 1), orientation), image.mode.endswith("A"))


def _decode_deep_png(file: IO[bytes], image: Image.Image) -> Decoded:
    """Pillow would keep only the upper 8 of these 16 bits."""
    import imagecodecs

    orientation = image.getexif().get(ExifTags.Base.Orientation)
    file.seek(0)
    pixels = np.atleast_3d(imagecodecs.png_decode(file.read())).transpose(2, 0, 1)
    return Decoded(_upright(pixels, orientation), len(pixels) in (2, 4))


def _decode_tiff(file: IO[bytes], name: object) -> Decoded:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        sizes = series.sizes
        pixel_count = sizes.get("height", 1) * sizes.get("width", 1)
        require_at_most(pixel_count, MAX_PIXELS, name, "pixels")
        require_at_most(series.nbytes, MAX_LOADED_BYTES, name, "bytes unpacked")
        planes = series.size // pixel_count
        frames = planes // (sizes.get("channel", 1) * sizes.get("sample", 1))
        frames *= sum(other.shape == series.shape for other in tiff.series)
        if frames > 1:
            raise InputError(
                f"{name} is a stack of {frames:,} frames, but one picture is needed. Save each on its own."
            )
        return tiff_picture(series.asarray(), series.axes, series.keyframe)


def tiff_picture(stored: NDArray[Any], axes: str, page: "tifffile.TiffPage") -> Decoded:
    """Interpret stored values by the tags of their page."""
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

    pixels = np.moveaxis(stored, [axes.index("Y"), axes.index("X")], [-2, -1])
    pixels = pixels.reshape(-1, *pixels.shape[-2:])
    has_alpha = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    white = 2**page.bitspersample - 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind in "bu":
        pixels = ~pixels & pixels.dtype.type(white)
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and not page.is_imagej:
        # ImageJ's palette is only a way to display the values, which are the data.
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        pixels, has_alpha = palette.astype(np.uint8)[:, pixels[0].astype(np.intp)], False
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        paper = white - pixels[:4].astype(np.float32)
        pixels, has_alpha = np.rint(paper[:3] * paper[3] / white).astype(pixels.dtype), False
    elif page.photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.JPEG:
        bands = [Image.fromarray(np.ascontiguousarray(band)) for band in pixels]
        pixels = np.asarray(Image.merge("YCbCr", bands).convert("RGB")).transpose(2, 0, 1)
    elif page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // white)
    return Decoded(_upright(pixels, page.tags.valueof("Orientation")), has_alpha)


def _upright(pixels: NDArray[Any], orientation: object) -> NDArray[Any]:
    """Undo the turn or mirroring that an EXIF or TIFF orientation records."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(1, 2)
    return pixels[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def grey_or_rgb(pixels: NDArray[Any], name: object) -> NDArray[Any]:
    """The simplest exact form of opaque (C, H, W) pixels, so that a picture is the same however it was saved."""
    if len(pixels) > 3 or pixels.dtype.kind == "c":
        found = "complex values" if pixels.dtype.kind == "c" else f"{len(pixels)} channels"
        raise InputError(f"{name} has {found}, but a picture is real, with 1 to 3 channels. Save those that you need.")
    # A sample rules out most pictures at almost no cost.
    parts = (np.s_[:, ::16, ::16], np.s_[:])
    if len(pixels) == 2:
        pixels = np.concatenate([pixels, np.zeros_like(pixels[:1])])
    elif len(pixels) == 3 and all((pixels[part][1:] == pixels[part][0]).all() for part in parts):
        pixels = pixels[:1]
    if pixels.dtype == np.uint16 and not any((pixels[part] % 257).any() for part in parts):
        return (pixels >> 8).astype(np.uint8)
    return pixels
