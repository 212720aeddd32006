"""Find the dtype and bands of a job's pixels, for `images.store`, before anything is written."""

from dataclasses import replace

import numpy as np

from workflow import limits
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.images.pixels import LARGE_PIXELS
from workflow.io.image_folder import ImageFolder
from workflow.io.threads import mapping
from workflow.tasks.input_workers import InputWorkers
from workflow.tasks.pixel_tiles import image_reader
from workflow.tasks.plan import Plan

_PIXELS_A_TASK, _LEAST_PIXELS = 2**28, 2**18

ValueTypes = dict[tuple[np.dtype, int], str]  # each dtype and number of bands, with a file of it


def with_pixel_type(workers: InputWorkers, plan: Plan, decodes: bool) -> Plan:
    """Have the workers read every image's header, or decode it."""
    images, folders = plan.data.images, plan.data.folders
    pixels = np.cumsum((images.heights * images.widths)[plan.images].clip(_LEAST_PIXELS))
    groups = np.split(plan.images, np.flatnonzero(np.diff(pixels // _PIXELS_A_TASK)) + 1)
    tasks = ((n, (images.take(rows), folders, decodes)) for n, rows in enumerate(groups))
    found: ValueTypes = {}
    with workers.progress.stage("Checking images", len(plan.images)) as advance:
        for number, types in workers.cluster().run(_value_types, tasks):
            found |= types
            advance(len(groups[number]))
    return replace(plan, pixel_type=_common_type(found))


def _value_types(images: ImageTable, folders: list[ImageFolder], decodes: bool) -> ValueTypes:
    """Read the images' headers. Raises ImageError if one is missing or has another size.

    decodes: also if one is damaged.
    """

    def examine(row: int) -> tuple[tuple[np.dtype, int], str]:
        image = image_reader(images, folders, row)
        if decodes:
            for _ in image.pieces():
                pass
        return image.value_type(), image.place

    is_small = (images.heights * images.widths).max() <= LARGE_PIXELS
    with mapping(is_small and any(folder.is_remote for folder in folders)) as each:
        return dict(each(examine, range(len(images))))


def _common_type(found: ValueTypes) -> tuple[np.dtype, int]:
    """The dtype that holds every image's values exactly, and the most bands."""
    common = np.result_type(*(dtype for dtype, _ in found))
    for (dtype, bands), place in found.items():
        if bands > limits.MAX_STORED_BANDS:
            raise InputError(
                f"{place}: it has {bands:,} bands, and images.store takes up to "
                f"{limits.MAX_STORED_BANDS:,}. Turn that setting off."
            )
        if dtype.itemsize == 8 and dtype != common:
            raise InputError(
                f"{place}: its values are {dtype}, and no dtype holds both those and the other "
                "images'. Convert the images to one dtype, or turn images.store off."
            )
    return common, max(bands for _, bands in found)
