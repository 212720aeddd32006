"""A store's objects as one COCO instances file, each with its whole mask as RLE."""

import json
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import workflow
from workflow.dataset import Dataset
from workflow.dataset.columns import image_column
from workflow.ids import Id, canonical
from workflow.io.outputs import new_file
from workflow.store.manifest import Manifest
from workflow.store.reader import StoreReader
from workflow.tasks.parcels import Arguments
from workflow.tools.partitions import Partitions
from workflow.wording import counted


class _Rle(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str


class _Annotation(msgspec.Struct, gc=False, omit_defaults=True):
    id: Id
    image_id: Id
    category_id: Id
    iscrowd: int
    area: float
    bbox: list[float]
    segmentation: _Rle | tuple[()]
    difficult: int = 0


def export_coco(partitions: Partitions, output: Path, overwrite: bool) -> list[str]:
    """Returns notes for the user. pycocotools loses entries whose id repeats, so none does."""
    reader, dataset = partitions.reader, Dataset(partitions.reader)
    manifest, size = reader.manifest, reader.manifest.layout.partition_size
    notes: list[str] = []
    with new_file(output, overwrite) as staged, staged.open("wb") as file:
        image_ids = _distinct(dataset.image_ids, "Image", notes)
        with reader.mapping() as each:
            numbers = range(manifest.layout.partitions)
            stored = list(each(partial(reader.text, "objects/id"), numbers))
        object_ids = _distinct(list(chain.from_iterable(stored)), "Annotation", notes)
        starts = [0, *accumulate(map(len, stored))]
        categories = _categories(manifest, notes)
        category_ids = {label: category["id"] for label, category in categories.items()}
        head = {
            "info": {"description": f"Exported by mask-workflow {workflow.__version__}"},
            "licenses": [],
            "categories": list(categories.values()),
            "images": _images(dataset, image_ids),
        }
        file.write(_as_ascii(head)[:-1] + b',"annotations":[')

        def arguments(i: int) -> Arguments:
            own_objects = object_ids[starts[i] : starts[i + 1]]
            return image_ids[i * size : (i + 1) * size], own_objects, category_ids

        with closing(partitions.run(annotations_as_json, arguments)) as texts:
            for number, text in enumerate(filter(None, texts)):
                file.writelines([b",\n" * (number > 0), text])
        file.write(b"]}\n")
    if (statistics := manifest.counts.statistics) and statistics.voids:
        notes.append(
            f"Left out: the void of {counted(statistics.voids, 'image')}, for which COCO has no "
            "form. PNGs keep it"
        )
    return notes


def annotations_as_json(
    reader: StoreReader,
    partition: int,
    image_ids: Sequence[Id],
    ids: Sequence[Id],
    category_ids: dict[int, Id],
) -> bytes:
    """The partition's entries, with commas between them."""

    def column(name: str, length: int = len(ids)) -> NDArray:
        return reader.rows(f"objects/{name}", partition, 0, length)

    sizes = reader.sizes(partition)
    images = np.repeat(np.arange(len(image_ids)), np.diff(column("offsets", len(image_ids) + 1)))
    edges = column("rle_offsets", len(ids) + 1).tolist()
    text = column("rle", edges[-1]).tobytes().decode()
    corners = column("boxes")
    near = _shortest(corners[:, :2], 0)
    boxes = np.hstack([near, _shortest(corners[:, 2:], near)])
    columns = (
        images, column("labels"), column("is_crowd").view(np.uint8), _shortest(column("areas"), 0),
        boxes, column("has_mask"), column("is_difficult").view(np.uint8),
    )  # fmt: skip
    entries = [
        _Annotation(
            id_, image_ids[image], category_ids[label], crowd, area, box,
            _Rle(sizes[image], text[start:stop]) if has_mask else (), difficult,
        )
        for id_, (start, stop), image, label, crowd, area, box, has_mask, difficult in zip(
            ids, pairwise(edges), *(each.tolist() for each in columns), strict=True
        )
    ]  # fmt: skip
    return _as_ascii(entries)[1:-1]


def _shortest(stored: NDArray[np.float32], base: NDArray | int) -> NDArray[np.float64]:
    """What gives `stored` again when added to `base`, of its shape: to two decimals if it can."""
    exact = stored.astype(np.float64) - base
    short = exact.round(2)
    return np.where((base + short).astype(np.float32) == stored, short, exact)


def _as_ascii(content: Any) -> bytes:
    """pycocotools reads its file in the locale's encoding."""
    text = msgspec.json.encode(content)
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":")).encode()


def _distinct(ids: Sequence[Any], noun: str, notes: list[str]) -> Sequence[Id]:
    """`ids` themselves, or else new ones and a note."""
    found = set(ids)
    if len(found) == len(ids) and None not in found:
        return ids
    notes.append(f"{noun} ids repeat or are missing, so they are numbered from 1 instead")
    return range(1, len(ids) + 1)


def _images(dataset: Dataset, ids: Sequence[Id]) -> list[dict[str, Any]]:
    heights, widths = (image_column(dataset, side).tolist() for side in ("height", "width"))
    images = [
        {"id": id_, "file_name": name, "height": height, "width": width}
        for id_, name, height, width in zip(ids, dataset.file_names, heights, widths, strict=True)
    ]
    if ids is not dataset.image_ids:
        for image, original in zip(images, dataset.image_ids, strict=True):
            image["original_id"] = original
    return images


def _categories(manifest: Manifest, notes: list[str]) -> dict[int, dict[str, Any]]:
    """By label, in rising order."""
    classes = {entry.label: entry for entry in reversed(manifest.classes)}
    labels = sorted(classes)
    ids = [classes[label].category_id for label in labels]
    if len(set(map(canonical, ids))) < len(ids):
        notes.append("Category ids repeat, so the labels stand in for them")
        ids = list(labels)
    return {
        label: {"id": id_, "name": classes[label].name, "isthing": int(not classes[label].is_stuff)}
        for label, id_ in zip(labels, ids, strict=True)
    }
