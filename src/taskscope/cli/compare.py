"""`taskscope compare`."""

from pathlib import Path
from typing import Annotated

import typer

from taskscope import __version__
from taskscope.cli.options import Json, new_app
from taskscope.cli.output import print_summary
from taskscope.core.errors import InputError

app = new_app()


@app.command(no_args_is_help=True)
def compare(
    image: Annotated[Path, typer.Argument(help="The image to judge.")],
    reference: Annotated[Path, typer.Argument(help="What it should look like.")],
    as_json: Json = False,
) -> None:
    """Measure PSNR and SSIM against a reference of the same size."""
    from taskscope.io.images import read_pictures

    pictures = read_pictures([image, reference], clip=False)
    sizes = [f"{picture.shape[2]} x {picture.shape[1]}" for picture in pictures]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"{image} is {sizes[0]} pixels, but {reference} is {sizes[1]}. Bring them to one size first, for example "
            "with taskscope resample resize."
        )
    import numpy as np

    from taskscope import metrics

    first, second = np.broadcast_arrays(*pictures)
    summary = {"psnr_db": metrics.psnr(first.copy(), second.copy()), "ssim": metrics.ssim(first.copy(), second.copy())}
    print_summary({"version": __version__, **summary}, as_json=as_json)
