"""Export a data set's objects as one COCO instances file, with whole masks as RLE or polygons."""

import json
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from workflow.dataset import Dataset
from workflow.dataset.evaluation.ground_truth import (
    PartIds,
    annotation_entries,
    document_head,
    part_ids,
)
from workflow.dataset.views import View
from workflow.exporters.export_tasks import Tasks, images_with
from workflow.exporters.own_folders import new_export
from workflow.io.staging import new_file

_MARK = b'{"info":{"description":"Exported by mask-workflow'


def export_coco(
    tasks: Tasks, dataset: Dataset, output: Path, overwrite: bool, as_polygons: bool
) -> list[str]:
    """Write `Dataset.to_coco`'s document, a part at a time. Returns notes for the user.

    That of tiles has each tile as an image. Their files go in a folder beside it.
    """
    view, head, notes = dataset._view, document_head(dataset), []
    with ExitStack() as stack:
        if view.is_tiled:
            from workflow.exporters.tile_images import export_tiles  # It needs OpenCV.

            is_file = output.suffix.lower() == ".json"
            root, name = (output.parent, output.name) if is_file else (output, "annotations.json")
            folder = f"{output.stem}_images" if is_file else "images"
            staging = stack.enter_context(
                new_export([dataset], root, (folder, name), _MARK, overwrite)
            )
            tiles = export_tiles(tasks, dataset, output, staging / folder)
            head["images"] = list(map(dict.__or__, head["images"], tiles))
            notes.append(f"The tiles' images are in {root / folder}")
            output = staging / name
        file, objects = (
            stack.enter_context(new_file(output, overwrite)),
            dataset._coco_ids.annotations(),
        )
        ids_at = part_ids(dataset, objects)
        file.write(_as_ascii(head)[:-1] + b',"annotations":[')
        texts = tasks.run(
            annotations_as_json, view, view.in_order(), lambda at: (as_polygons, ids_at(at))
        )
        with closing(texts):
            for number, text in enumerate(filter(None, texts)):
                file.writelines([b",\n" * (number > 0), text])
        file.write(b"]}\n")
    are_new = {
        "Image": dataset._coco_ids.images.originals,
        "Annotation": objects.originals,
        "Category": dataset._coco_ids.has_new_categories,
    }
    notes += [
        f"{kind} ids are numbered anew, because pycocotools would misread the input's. "
        "Those are kept as original_id"
        for kind, is_new in are_new.items()
        if is_new
    ]
    if images := images_with([view], "voids"):
        notes.append(f"Left out: the void of {images}, for which COCO has no form. PNGs keep it")
    if images := images_with([view], "stacked"):
        notes.append(
            f"Left out: which object is on top in {images}, for which COCO has no form. "
            "PNGs keep it"
        )
    return notes


def annotations_as_json(view: View, as_polygons: bool, ids: PartIds) -> bytes:
    """Encode a view's annotations, with commas between them."""
    polygons = _polygon_lists(view) if as_polygons else None
    return _as_ascii(annotation_entries(view, *ids, polygons))[1:-1]


def _polygon_lists(view: View) -> list[list[list[float]]]:
    """Each object's polygons, each x, y, x, y, ..."""
    from workflow.exporters.contours import mask_polygons  # It needs Numba.

    found = mask_polygons(view)
    numbers = found.vertices.ravel().tolist()
    rings = [numbers[start:stop] for start, stop in pairwise((2 * found.vertex_offsets).tolist())]
    return [rings[start:stop] for start, stop in pairwise(found.ring_offsets.tolist())]


def _as_ascii(content: Any) -> bytes:
    """Encode as ASCII JSON, because pycocotools reads its file in the locale's encoding."""
    text = msgspec.json.encode(content)
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":")).encode()
