"""Export stores as a folder that Ultralytics trains on: labels, linked images and `data.yaml`."""

import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml

from workflow.dataset import Dataset
from workflow.dataset.tiles.tile_views import TileView
from workflow.dataset.views import View
from workflow.errors import InputError
from workflow.exporters.export_tasks import Tasks, images_with
from workflow.exporters.own_folders import new_export
from workflow.exporters.tile_images import file_stems, image_files, make_folders, write_tiles
from workflow.exporters.yolo_labels import ClassKey, Task, class_keys, count_rotated, label_files
from workflow.io.staging import explained, write_files
from workflow.kernels.image.opencv import cv2
from workflow.wording import counted

_DESCRIPTION = "data.yaml"
_ENTRIES = ("images", "labels", _DESCRIPTION)
_MARK = b"# Exported by mask-workflow\n"
_READABLE = (".avif", ".bmp", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp")
# Ultralytics skips hidden names, and finds labels by replacing a path's last `images`.
_MISLEADING = re.compile(r"(?<![^/\\])(?=\.[^./\\]|images[/\\])")


def export_yolo(
    tasks: Tasks, splits: dict[str, Dataset], output: Path, overwrite: bool
) -> list[str]:
    """splits: `train` and perhaps `val`. Returns notes for the user."""
    for dataset in splits.values():
        _require_exportable(dataset, splits["train"])
    indices: dict[ClassKey, int] = {}
    classes = {
        split: {label: indices.setdefault(key, len(indices)) for label, key in keys.items()}
        for split, keys in zip(splits, map(class_keys, splits.values()), strict=True)
    }
    task, upright = _choose_task(list(splits.values()))
    description = {
        **({"task": task} if task == "obb" else {}),  # Four corners could be a polygon.
        "train": "images/train",
        "val": "images/val" if "val" in splits else "images/train",
        "names": {index: name for (name, _), index in indices.items()},
    }
    text = yaml.safe_dump(description, sort_keys=False, allow_unicode=True, encoding="utf-8")
    counts = np.zeros(3, np.int64)
    with new_export(splits.values(), output, _ENTRIES, _MARK, overwrite) as staging:
        for split, dataset in splits.items():
            counts += _write_split(tasks, dataset, output, staging, split, classes[split], task)
        write_files(staging, [(_DESCRIPTION, _MARK + text)])
    return _notes(splits, upright, *counts.tolist())


def write_partition(
    view: View, output: Path, staging: str, split: str, classes: dict[int, int], task: Task,
    stems: list[str],
) -> tuple[int, int, int]:  # fmt: skip
    """Write labels and link images. Returns `label_files`' counts, and that of images converted."""
    texts, left_out, moved = label_files(view, classes, task)
    files = [(f"labels/{split}/{stem}.txt", text) for stem, text in zip(stems, texts, strict=True)]
    names, converted = view.read("images/file_name"), 0
    with explained(output):
        write_files(staging, files)
        if isinstance(view, TileView):
            write_tiles(view, output, f"{staging}/images/{split}", stems, as_rgb=True)
            return left_out, moved, 0
        for at, image in enumerate(image_files(view)):
            stem, suffix = f"images/{split}/{stems[at]}", posixpath.splitext(names[at])[1]
            path = image.local_path()
            if suffix.lower() not in _READABLE or not image.is_shown_as_annotated():
                pixels = cv2.imencode(".png", image.decode()[..., ::-1])[1].tobytes()
                write_files(staging, [(f"{stem}.png", pixels)])
                converted += 1
            elif path:
                with suppress(FileExistsError):  # from this task's first attempt
                    os.symlink(path, f"{staging}/{stem}{suffix}")
            else:
                write_files(staging, [(stem + suffix, image.encoded)])
    return left_out, moved, converted


def _choose_task(datasets: list[Dataset]) -> tuple[Task, int]:
    """Also returns the number of rotated boxes that it makes upright."""
    if datasets[0].has_masks:
        return "segment", 0
    rotated, objects = np.sum(
        [count_rotated(each._view.whole_images) for each in datasets], axis=0
    ).tolist()
    return ("obb", 0) if 0 < rotated == objects else ("detect", rotated)


def _write_split(
    tasks: Tasks, dataset: Dataset, output: Path, staging: Path, split: str,
    classes: dict[int, int], task: Task,
) -> np.ndarray:  # fmt: skip
    view, common = dataset._view, (output, str(staging), split, classes, task)
    names = [_MISLEADING.sub("_", name) for name in view.whole_images.read("images/file_name")]
    stems = file_stems(view, names)
    for kind in _ENTRIES[:2]:
        make_folders(staging / kind / split, stems)
    counts = tasks.run(
        write_partition,
        view,
        view.by_partition(),
        lambda at: (*common, [stems[k] for k in at.tolist()]),
    )
    return np.sum(list(counts), axis=0)


def _require_exportable(dataset: Dataset, train: Dataset) -> None:
    if dataset.has_masks != train.has_masks:
        raise InputError(
            f"{train.location} and {dataset.location}: only one has masks, and Ultralytics needs "
            "one kind of label. Give two stores with masks, or two without."
        )


def _notes(
    splits: dict[str, Dataset], upright: int, left_out: int, moved: int, converted: int
) -> list[str]:
    views = [each._view for each in splits.values()]
    crowds = sum(int(view.read("objects/is_crowd").sum()) for view in views)
    voids = images_with(views, "voids")
    lacking = "a mask, or with an empty one" if splits["train"].has_masks else "area in the image"
    notes = {
        "Validation would be on the training images. Give --val STORE to add a validation split": (
            "val" not in splits
        ),
        f"Left out: {counted(left_out, 'object')} without {lacking}": left_out,
        f"Made upright: {counted(upright, 'rotated object')}, each as the box that encloses it. "
        "Oriented boxes are written only if all boxes are rotated": upright,
        f"Corners were moved into the image for {counted(moved, 'oriented object')}": moved,
        f"Left out: the void of {voids}, for which YOLO has no form": voids,
        f"Left out: {counted(crowds, 'crowd')}, which YOLO would learn as single objects. To "
        'write them all the same, rebuild with objects.crowd = "object"': crowds,
        f"Written as PNG, not linked: {counted(converted, 'image')} that Ultralytics would turn "
        "by EXIF, or could not read": converted,
        "The tiles are 8-bit RGB, as Ultralytics reads them. The formats coco and png keep every "
        "band and bit": any(view.is_tiled for view in views),
    }
    return [note for note, applies in notes.items() if applies]
