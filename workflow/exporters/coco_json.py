"""Export a store's objects as one COCO instances file, each with its whole mask as RLE."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from workflow.dataset import Dataset
from workflow.dataset.evaluation.ground_truth import (
    annotation_entries,
    document_head,
    partition_ids,
)
from workflow.exporters.export_tasks import Partitions
from workflow.io.staging import new_file
from workflow.store.reader import StoreReader
from workflow.wording import counted


def export_coco(partitions: Partitions, output: Path, overwrite: bool) -> list[str]:
    """Write `Dataset.to_coco`'s document, a partition at a time. Returns notes for the user."""
    dataset = Dataset(partitions.reader)
    with new_file(output, overwrite) as file:
        ids = partition_ids(dataset)
        file.write(_as_ascii(document_head(dataset))[:-1] + b',"annotations":[')
        with closing(partitions.run(annotations_as_json, ids.__getitem__)) as texts:
            for number, text in enumerate(filter(None, texts)):
                file.writelines([b",\n" * (number > 0), text])
        file.write(b"]}\n")
    are_new = {
        "Image": dataset._coco_ids.images.originals,
        "Annotation": any(objects.originals for _, objects, _ in ids),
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
    return notes


def annotations_as_json(reader: StoreReader, partition: int, *ids: Any) -> bytes:
    """Encode a partition's annotations, with commas between them. ids: its `PartitionIds`."""
    return _as_ascii(annotation_entries(reader, partition, *ids))[1:-1]


def _as_ascii(content: Any) -> bytes:
    """Encode as ASCII JSON, because pycocotools reads its file in the locale's encoding."""
    text = msgspec.json.encode(content)
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":")).encode()
