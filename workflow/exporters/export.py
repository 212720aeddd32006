"""Export a store or a view for trainers that read only PNGs, COCO JSON or YOLO labels."""

import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from workflow.dataset import Dataset
from workflow.dataset.opening import as_dataset
from workflow.errors import ConfigError, InputError
from workflow.exporters.coco_json import export_coco
from workflow.exporters.export_tasks import Tasks
from workflow.exporters.png_folder import export_png
from workflow.io.locations import Location, Locations
from workflow.io.staging import output_path
from workflow.wording import counted

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Exported:
    """The result of `export`. notes: where the output differs from what a reader might expect."""

    output: str
    images: int
    seconds: float
    notes: list[str]

    def __str__(self) -> str:
        images = counted(self.images, "image")
        return "\n  ".join([f"Wrote {self.output} ({images}) in {self.seconds:.1f} s", *self.notes])


def export(
    store: Dataset | Location,
    output: Location,
    format: Literal["png", "coco", "yolo"],
    *,
    masks: Literal["semantic", "instance"] = "semantic",
    bright: bool = False,
    val: Dataset | Location | None = None,
    images: Locations | None = None,
    val_images: Locations | None = None,
    polygons: bool = False,
    client: "Client | str | None" = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> Exported:
    """Write a folder with a PNG for each image, one COCO file, or a YOLO data set.

    Tiles are written with their images.

    store: a data set, or the location of a store or a saved view.
    masks: the masks that the PNGs hold. bright: give them `preview`'s colours. A reader that
        converts to grey, as Detectron2's does, then gets wrong labels.
    val: for YOLO, the same for the validation split.
    images, val_images: for YOLO and tiles, where each store's images are now; as for `open`.
    polygons: give COCO polygons with the masks' pixels, in place of RLE.
    client, workers, progress: as for `run`. overwrite: replace files of the same names.
    """
    started = time.monotonic()
    if format not in ("png", "coco", "yolo"):
        raise ConfigError(f"format must be yolo, png or coco, not {format!r}.")
    if format != "yolo" and val is not None:
        raise ConfigError("val is for YOLO. Leave it out, or choose format yolo.")
    if val_images and val is None:
        raise ConfigError("val_images are those of the store val. Give that too.")
    if format != "png" and (bright or masks != "semantic"):
        raise ConfigError("masks and bright are for PNGs. Leave them out, or choose format png.")
    if polygons and format != "coco":
        raise ConfigError("polygons is for COCO JSON. Leave it out, or choose format coco.")
    splits = {"train": as_dataset(store, images=images or None, storage_options=storage_options)}
    if val is not None:
        splits["val"] = as_dataset(val, images=val_images or None, storage_options=storage_options)
    needs_images = format == "yolo" or splits["train"]._view.is_tiled
    if images and not needs_images:
        raise ConfigError("images is for YOLO and for tiles. Leave it out, or choose format yolo.")
    for split, dataset in splits.items():
        if needs_images and not dataset.has_images:
            raise InputError(
                f"{dataset.location}: the store does not know where its images are, and this "
                f"export needs them. Give their folder with --{'val-' * (split == 'val')}images."
            )
        if not len(dataset):
            raise InputError(f"{dataset.location} has no images to export.")
        for reader, _ in dataset._view.opened:
            path = output_path(output, reader.location)
    tasks, count = Tasks(client, workers, progress), sum(map(len, splits.values()))
    if format == "yolo":
        from workflow.exporters.yolo_folder import export_yolo  # It needs Numba and OpenCV.

        notes = export_yolo(tasks, splits, path, overwrite)
    elif format == "png":
        notes = export_png(tasks, splits["train"], path, f"masks/{masks}", bright, overwrite)
    else:
        notes = export_coco(tasks, splits["train"], path, overwrite, polygons)
    return Exported(os.fspath(output), count, time.monotonic() - started, notes)
