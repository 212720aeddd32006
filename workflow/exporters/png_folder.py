"""Export a data set's merged masks as a folder of PNGs."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workflow.dataset import Dataset
from workflow.dataset.mask_arrays import mask_array
from workflow.dataset.views import View
from workflow.errors import InputError, StoreError, WorkflowError
from workflow.exporters.export_tasks import Tasks
from workflow.exporters.own_folders import new_export
from workflow.exporters.png_encoding import encode_pngs, palette_chunk
from workflow.exporters.png_names import RENAMED, png_names
from workflow.io.image_folder import ImageFolder
from workflow.io.locations import is_url
from workflow.io.staging import REPLACING, explained, new_files, write_files
from workflow.store.layout import INSTANCE
from workflow.wording import counted

_TILE_ENTRIES = ("images", "masks", "tiles.json")
_MARK = b'{"exported_by": "mask-workflow", "tiles": '


def export_png(
    tasks: Tasks, dataset: Dataset, output: Path, array: str, bright: bool, overwrite: bool
) -> list[str]:
    """Write a PNG for each image's mask in `array`. Returns notes for the user."""
    view = dataset._view
    dtype = mask_array(view, array).dtype
    if dtype not in ("uint8", "uint16"):
        raise StoreError(
            f"{dataset.location}: its labels need more than a PNG's 16 bits. Rebuild it with "
            'masks.labels = "contiguous", or export it as coco.'
        )
    palette = palette_chunk(int(array == INSTANCE or dataset.has_background), bright)

    def write(folder: Path, names: list[str]) -> None:
        common, parts = (output, str(folder), array, palette), view.by_partition()
        list(
            tasks.run(
                write_pngs, view, parts, lambda at: (*common, [names[k] for k in at.tolist()])
            )
        )

    notes = ["The PNGs are 16-bit grey: read them without a cast to 8 bits"] * (dtype == "uint16")
    if view.is_tiled:
        _export_tiles(tasks, dataset, output, write, overwrite)
        return notes
    file_names = dataset.file_names
    names, renamed = png_names(file_names, dataset.image_ids)
    files = names + [RENAMED] * bool(renamed)
    folders = sorted({name.rpartition("/")[0] for name in names})
    images = [ImageFolder(each) for each in dataset.image_folders if not is_url(each)]

    def require_free() -> None:
        _require_folders_inside(output, folders)
        taken = [row for row, name in enumerate(files) if os.path.lexists(f"{output}/{name}")]
        if taken and not overwrite:
            raise WorkflowError(
                f"{output}: it has {counted(len(taken), 'file')} that the export would replace, "
                f"such as {files[taken[0]]}. {REPLACING.format('them')}"
            )
        for row in taken:
            file_name = file_names[row] if row < len(names) else ""
            _require_replaceable(output / files[row], images, file_name)

    with explained(output):
        with new_files(output, files, require_free) as staging:
            write(staging, names)
            if renamed:
                write_files(staging, [(RENAMED, _renamed_as_json(dataset, names, renamed))])
        if overwrite and not renamed and (output / RENAMED).is_file():
            (output / RENAMED).unlink()  # It would misdescribe the new files.
    if renamed:
        notes.append(
            f"Renamed: {counted(len(renamed), 'image')} whose name another has too, or no file "
            f"can have; {RENAMED} lists them"
        )
    return notes


def _export_tiles(
    tasks: Tasks, tiles: Dataset, output: Path, write_masks: Callable[[Path, list[str]], None],
    overwrite: bool,
) -> None:  # fmt: skip
    """Write `images/` and `masks/` with the same names, and a list of the tiles."""
    from workflow.exporters.tile_images import export_tiles, make_folders  # It needs OpenCV.

    with new_export([tiles], output, _TILE_ENTRIES, _MARK, overwrite) as staging:
        listed = export_tiles(tasks, tiles, output, staging / "images")
        names = [each["file_name"].rpartition(".")[0] + ".png" for each in listed]
        make_folders(staging / "masks", names)
        write_masks(staging / "masks", names)
        write_files(staging, [(_TILE_ENTRIES[-1], _MARK + json.dumps(listed).encode() + b"}\n")])


def write_pngs(
    view: View, output: Path, staging: str, array: str, palette: bytes, names: list[str]
) -> None:
    """Write one partition's PNGs in the staging folder. output: for error messages."""
    # All are encoded first: threads that mix the two spend a third of their time on the GIL.
    contents = list(encode_pngs(view.masks(array), palette))
    with explained(output):
        write_files(staging, zip(names, contents, strict=True))


def _renamed_as_json(dataset: Dataset, names: list[str], rows: list[int]) -> bytes:
    listed = [
        {
            "image_id": dataset.image_ids[row],
            "file_name": dataset.file_names[row],
            "png": names[row],
        }
        for row in rows
    ]
    return json.dumps(listed, indent=1, ensure_ascii=False).encode()


def _require_folders_inside(output: Path, folders: list[str]) -> None:
    for folder in (output / each for each in folders):
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and nearest.resolve().is_relative_to(output)):
            raise WorkflowError(
                f"{nearest}: PNGs would go in here, but it is a file, or a link that leads out of "
                "the output. Move it away, or choose another output path."
            )


def _require_replaceable(file: Path, images: list[ImageFolder], file_name: str) -> None:
    """Raise if `file` is a folder or the image itself, which not even --overwrite replaces."""
    if file.is_dir():
        raise WorkflowError(f"{file}: this is a folder. Move it, or choose another output path.")
    for folder in images:
        with suppress(InputError, OSError, ValueError):
            if folder.local_path(file_name).samefile(file):
                raise WorkflowError(
                    f"{file}: this is the image itself. Choose another output path."
                )
