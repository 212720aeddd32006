"""Ultralytics' default training batches: mosaics of 640 x 640, with masks at a quarter of that."""

import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial

from benchmarks.trainers import Data

import workflow
from workflow.training import YoloCollation

BATCH = 16


def contenders(data: Data, workers: int) -> dict[str, Callable[[], Iterable]]:
    os.environ["YOLO_VERBOSE"] = "false"
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    folder, store = data.folder / "yolo", workflow.open(data.store)
    if not folder.exists():
        export = ["export", data.store, "-o", folder, "--format", "yolo"]
        subprocess.run([sys.executable, "-m", "workflow", *export], check=True, capture_output=True)
    names = {"names": dict.fromkeys(range(len(store.category_ids)), ""), "channels": 3}

    def ours() -> Iterable:
        options = {"transform": "yolo-seg", "collate": YoloCollation(), "threads": workers}
        return workflow.Loader(workflow.open(data.store), BATCH, **options)

    def theirs(cache: str | bool) -> Iterable:
        settings = get_cfg(overrides={"task": "segment", "cache": cache})
        with redirect_stdout(io.StringIO()):  # its progress bars
            images = build_yolo_dataset(settings, str(folder / "images" / "train"), BATCH, names)
        return build_dataloader(images, BATCH, workers, device="cpu")

    return {
        "ours": ours,
        "Ultralytics": partial(theirs, False),
        'Ultralytics, cache="ram": every image is decoded and resized beforehand': partial(
            theirs, "ram"
        ),
    }
