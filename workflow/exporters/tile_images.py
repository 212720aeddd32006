"""Name the tiles of an export, and write their pixels."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from workflow.dataset import Dataset
from workflow.dataset.images.image_files import ImageFile
from workflow.dataset.tiles.tile_views import TileView
from workflow.dataset.views import View
from workflow.exporters.export_tasks import Tasks
from workflow.exporters.png_names import png_names
from workflow.images.pixels import Pixels
from workflow.io.staging import explained, write_files
from workflow.kernels.image.opencv import cv2

_TO_BGR = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}  # by the numbers of bands that a PNG holds


def file_stems(view: View, file_names: list[str]) -> list[str]:
    """Unique paths without a suffix: each image's, and for a tile then its x1, y1, x2 and y2.

    file_names: of `view.whole_images`.
    """
    names = png_names(file_names, view.whole_images.read("images/id"))[0]
    if isinstance(view, TileView):
        wanted = [
            "{}_{}_{}_{}_{}.png".format(names[image].removesuffix(".png"), *window)
            for image, window in zip(view.owners.tolist(), view.windows().tolist(), strict=True)
        ]
        names = png_names(wanted, range(len(wanted)))[0]
    return [name.removesuffix(".png") for name in names]


def export_tiles(tasks: Tasks, tiles: Dataset, output: Path, folder: Path) -> list[dict[str, Any]]:
    """Write each tile's pixels in `folder`, with every band and bit. output: for error messages.

    Returns each one's `file_name` there, its image's as `original_file_name`, and its `window`.
    """
    view: Any = tiles._view
    stems = file_stems(view, view.whole_images.read("images/file_name"))
    make_folders(folder, stems)
    parts, names = list(view.by_partition()), np.empty(len(view), object)
    written = tasks.run(
        write_tiles, view, parts, lambda at: (output, str(folder), [stems[k] for k in at.tolist()])
    )
    for own, (positions, _) in zip(written, parts, strict=True):
        names[positions] = own
    return [
        {"file_name": name, "original_file_name": original, "window": window}
        for name, original, window in zip(
            names, tiles._file_names, view.windows().tolist(), strict=True
        )
    ]


def make_folders(root: Path, stems: list[str]) -> None:
    for folder in {stem.rpartition("/")[0] for stem in stems}:
        (root / folder).mkdir(parents=True, exist_ok=True)


def write_tiles(
    view: TileView, output: Path, folder: str, stems: list[str], as_rgb: bool = False
) -> list[str]:
    """Write a file for each tile, and return their names. as_rgb: write `Sample.image` instead."""
    names = []
    for stem, image, (x1, y1, x2, y2), size in zip(
        stems, image_files(view.images), view.windows().tolist(), view.sizes(), strict=True
    ):
        pixels = replace(image.described, values=image.values((slice(y1, y2), slice(x1, x2))))
        if as_rgb:
            pixels = Pixels(image.files.as_rgb(pixels))
        padding = (0, size[0] - y2 + y1), (0, size[1] - x2 + x1), (0, 0)
        black = 0 if as_rgb else image.files.range_of(pixels)[0]
        values = np.pad(pixels.values, padding, constant_values=black)
        suffix, content = _encode(values, pixels)
        names.append(stem + suffix)
        with explained(output):
            write_files(folder, [(names[-1], content)])
    return names


def image_files(view: View) -> Iterator[ImageFile]:
    """Each position's image. Neighbouring repeats share one."""
    image, last = None, None
    names, sizes = view.read("images/file_name"), view.sizes().tolist()
    for position, (name, (height, width)) in enumerate(zip(names, sizes, strict=True)):
        store, partition, row = place = view.locate(position)
        if image is None or place != last:
            image, last = store.image_files.of(partition, row, name, (height, width)), place
        yield image


def _encode(values: np.ndarray, meaning: Pixels) -> tuple[str, bytes]:
    """A suffix and a file of values (h, w, bands): a PNG if that keeps them, else a TIFF."""
    bands, white = values.shape[2], meaning.declared[1]
    is_plain = values.dtype == np.uint8 and white == 255 and not meaning.is_inverted
    is_rgba = meaning.has_alpha and bands == 4 and white in (255, 65535)
    if is_rgba or (is_plain and bands in (1, 3)):  # A PNG's fourth band is always alpha.
        return ".png", cv2.imencode(".png", values.take(_TO_BGR[bands], axis=2))[1].tobytes()
    has_spare_bits = values.dtype.kind == "u" and white < min(np.iinfo(values.dtype).max, 65535)
    tifffile.imwrite(
        file := io.BytesIO(),
        values if bands > 1 else values[..., 0],
        photometric="miniswhite" if meaning.is_inverted else "rgb" if bands == 3 else "minisblack",
        extrasamples=["unassalpha"] if meaning.has_alpha and bands == 2 else None,
        planarconfig="contig" if bands > 1 else None,
        compression="zlib",
        compressionargs={"level": 1},
        metadata=None,
        maxworkers=1,
        extratags=[("MaxSampleValue", "H", bands, [int(white)] * bands, True)] * has_spare_bits,
    )
    return ".tif", file.getvalue()
