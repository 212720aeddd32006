"""Export a store for trainers that read only PNGs or COCO JSON."""

import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from workflow.errors import ConfigError
from workflow.exporters.coco_json import export_coco
from workflow.exporters.export_tasks import Partitions
from workflow.exporters.png_folder import export_png
from workflow.io.locations import Location, absolute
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
    format: Literal["png", "coco"],
    *,
    masks: Literal["semantic", "instance"] = "semantic",
    bright: bool = False,
    polygons: bool = False,
    client: "Client | str | None" = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> Exported:
    """Write a folder with a PNG for each image, or one COCO file with each object's RLE.

    masks: the masks that the PNGs hold. bright: give them `preview`'s colours. A reader that
        converts to grey, as Detectron2's does, then gets wrong labels.
    polygons: give COCO polygons with the masks' pixels, in place of RLE.
    client, workers, progress: as for `run`. overwrite: replace files of the same names.
    """
    started = time.monotonic()
    if format not in ("png", "coco"):
        raise ConfigError(f"format must be png or coco, not {format!r}.")
    if format == "coco" and (bright or masks != "semantic"):
        raise ConfigError("masks and bright are for PNGs. Leave them out, or choose format png.")
    if polygons and format != "coco":
        raise ConfigError("polygons is for COCO JSON. Leave it out, or choose format coco.")
    root = absolute(store)
    reader = StoreReader(root, storage_options, read_manifest(root, storage_options))
    path, partitions = output_path(output, root), Partitions(reader, client, workers, progress)
    if format == "png":
        notes = export_png(partitions, path, f"masks/{masks}", bright, overwrite)
    else:
        notes = export_coco(partitions, path, overwrite, polygons)
    images = reader.manifest.layout.images
    return Exported(os.fspath(output), images, time.monotonic() - started, notes)
