"""Export a store's objects as one COCO instances file, with whole masks as RLE or polygons."""

import json
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from workflow.dataset import Dataset
from workflow.dataset.evaluation.ground_truth import (
    PartitionIds,
    annotation_entries,
    document_head,
    partition_ids,
)
from workflow.exporters.export_tasks import Partitions
from workflow.io.staging import new_file
from workflow.store.reader import StoreReader
from workflow.wording import counted


def export_coco(
    partitions: Partitions, output: Path, overwrite: bool, as_polygons: bool
) -> list[str]:
    """Write `Dataset.to_coco`'s document, a partition at a time. Returns notes for the user."""
    dataset = Dataset(partitions.reader)
    with new_file(output, overwrite) as file:
        ids = partition_ids(dataset)
        file.write(_as_ascii(document_head(dataset))[:-1] + b',"annotations":[')
        with closing(partitions.run(annotations_as_json, lambda k: (as_polygons, ids[k]))) as texts:
            for number, text in enumerate(filter(None, texts)):
                file.writelines([b",\n" * (number > 0), text])
        file.write(b"]}\n")
    are_new = {
        "Image": dataset._coco_ids.images.originals,
        "Annotation": any(objects.originals for _, objects, *_ in ids),
        "Category": dataset._coco_ids.has_new_categories,
    }
    notes = [
        f"{kind} ids are numbered anew, because pycocotools would misread the input's. "
        "Those are kept as original_id"
        for kind, is_new in are_new.items()
        if is_new
    ]
    if (statistics := partitions.reader.manifest.counts.statistics) and statistics.voids:
        notes.append(
            f"Left out: the void of {counted(statistics.voids, 'image')}, for which COCO has no "
            "form. PNGs keep it"
        )
    if statistics and statistics.stacked:
        notes.append(
            f"Left out: which object is on top in {counted(statistics.stacked, 'image')}, for "
            "which COCO has no form. PNGs keep it"
        )
    return notes


def annotations_as_json(
    reader: StoreReader, partition: int, as_polygons: bool, ids: PartitionIds
) -> bytes:
    """Encode a partition's annotations, with commas between them."""
    polygons = _polygon_lists(reader, partition) if as_polygons else None
    return _as_ascii(annotation_entries(reader, partition, *ids, polygons))[1:-1]


def _polygon_lists(reader: StoreReader, partition: int) -> list[list[list[float]]]:
    """Each object's polygons, each x, y, x, y, ..."""
    from workflow.exporters.contours import mask_polygons  # It needs Numba.

    found = mask_polygons(reader, partition)
    numbers = found.vertices.ravel().tolist()
    rings = [numbers[start:stop] for start, stop in pairwise((2 * found.vertex_offsets).tolist())]
    return [rings[start:stop] for start, stop in pairwise(found.ring_offsets.tolist())]


def _as_ascii(content: Any) -> bytes:
    """Encode as ASCII JSON, because pycocotools reads its file in the locale's encoding."""
    text = msgspec.json.encode(content)
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":")).encode()
