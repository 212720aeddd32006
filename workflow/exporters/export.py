"""Export a store for trainers that read only PNGs, COCO JSON or YOLO labels."""

import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from workflow.dataset.opening import open as open_store
from workflow.errors import ConfigError
from workflow.exporters.coco_json import export_coco
from workflow.exporters.export_tasks import Partitions
from workflow.exporters.png_folder import export_png
from workflow.io.locations import Location, Locations, absolute
from workflow.io.staging import output_path
from workflow.store.reader import StoreReader, read_manifest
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
    store: Location,
    output: Location,
    format: Literal["png", "coco", "yolo"],
    *,
    masks: Literal["semantic", "instance"] = "semantic",
    bright: bool = False,
    val: Location | None = None,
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

    masks: the masks that the PNGs hold. bright: give them `preview`'s colours. A reader that
        converts to grey, as Detectron2's does, then gets wrong labels.
    val: for YOLO, the store of the validation split.
    images, val_images: for YOLO, where each store's images are now; as for `open`.
    polygons: give COCO polygons with the masks' pixels, in place of RLE.
    client, workers, progress: as for `run`. overwrite: replace files of the same names.
    """
    started = time.monotonic()
    if format not in ("png", "coco", "yolo"):
        raise ConfigError(f"format must be yolo, png or coco, not {format!r}.")
    if format != "yolo" and (val or images):
        raise ConfigError("val and images are for YOLO. Leave them out, or choose format yolo.")
    if val_images and not val:
        raise ConfigError("val_images are those of the store val. Give that too.")
    if format != "png" and (bright or masks != "semantic"):
        raise ConfigError("masks and bright are for PNGs. Leave them out, or choose format png.")
    if polygons and format != "coco":
        raise ConfigError("polygons is for COCO JSON. Leave it out, or choose format coco.")
    root = absolute(store)
    reader = StoreReader(root, storage_options, read_manifest(root, storage_options))
    path, partitions = output_path(output, root), Partitions(reader, client, workers, progress)
    count = reader.manifest.layout.images
    if format == "yolo":
        from workflow.exporters.yolo_folder import export_yolo  # It needs Numba and OpenCV.

        splits = {"train": open_store(root, images or None, storage_options)}
        if val:
            output_path(output, absolute(val))
            splits["val"] = open_store(val, val_images or None, storage_options)
            count += len(splits["val"])
        notes = export_yolo(partitions, splits, path, overwrite)
    elif format == "png":
        notes = export_png(partitions, path, f"masks/{masks}", bright, overwrite)
    else:
        notes = export_coco(partitions, path, overwrite, polygons)
    return Exported(os.fspath(output), count, time.monotonic() - started, notes)
