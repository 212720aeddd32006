"""Put bad contents into a store, under checksums that are valid.

Run as a script, it fuzzes the reader. test_mutations.py does so with the kernels' bounds checked.
"""

import contextlib
import json
import shutil
import sys
from collections import Counter
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import zstandard
from mutations import ODD_VALUES, places

import workflow
from workflow import training
from workflow.store import codec
from workflow.store.manifest import record_key
from workflow.store.reader import read_manifest

EXTREMES = [-1, 0, 1, 2, 255, 65_535, 65_536, 2**31 - 1, -(2**31), 2**62, 1e30, np.nan, np.inf]


def frames_of(store, key):
    """Each chunk's zstd frame, by its slot."""
    slots = read_manifest(str(store)).layout.arrays[key.rpartition("/")[0]].slots
    shard = (store / key).read_bytes()
    index = np.frombuffer(shard[-16 * slots - 4 : -4], "<u8").reshape(-1, 2).tolist()
    return {n: shard[at : at + size - 4] for n, (at, size) in enumerate(index) if at != 2**64 - 1}


def forge(store, key, frames):
    """Write the shard `key` anew, and its record to match. frames: by slot."""
    manifest = read_manifest(str(store))
    slots = manifest.layout.arrays[key.rpartition("/")[0]].slots
    place = codec.place_of(manifest.job.id, key, manifest.format_version)
    shard = codec.encode_shard(list(frames.values()), np.array(list(frames)), slots, place)
    (store / key).write_bytes(shard)
    path = store / record_key(int(key.split(".")[1]))
    record = json.loads(path.read_bytes())
    record["shards"][key] = [len(shard), codec.shard_checksum(shard, slots, place)]
    path.write_text(json.dumps(record))


def forge_values(store, key, change):
    """change: edits the flat values of the shard's first chunk in place."""
    dtype = read_manifest(str(store)).layout.arrays[key.rpartition("/")[0]].dtype
    frames = frames_of(store, key)
    slot = min(frames)
    content = zstandard.ZstdDecompressor().stream_reader(frames[slot]).read()
    values = np.frombuffer(content, "uint8" if dtype == "bool" else dtype).copy()
    change(values)
    forge(store, key, frames | {slot: zstandard.compress(values.tobytes())})


def spoil(store, random):
    def change(values):
        used = max(len(np.trim_zeros(values, "b")), 1)
        for at in random.integers(used, size=random.choice([1, 1, 3, 20])):
            near = float(values[at]) + random.integers(-20, 20)
            with np.errstate(all="ignore"):
                values[at] = np.array(random.choice([near, random.choice(EXTREMES)])).astype(
                    values.dtype
                )

    if random.random() < 0.3:
        path = store / random.choice(["zarr.json", "zarr.json", record_key(0)])
        document = json.loads(path.read_bytes())
        spots = list(places(document, most=100))
        container, key = spots[random.integers(len(spots))]
        values = [*ODD_VALUES, "object", "float64", "int8", 1, 3, 65_536]
        container[key] = values[random.integers(len(values))]
        path.write_text(json.dumps(document))
        return
    keys = sorted(path.relative_to(store).as_posix() for path in store.glob("*/*/c.*"))
    keys += [key for key in keys if "rle" in key or "offsets" in key or "images/" in key]
    forge_values(store, str(random.choice(keys)), change)


def uses_of(dataset):
    """All the ways into the store's contents, each as a function."""
    crop = training.Compose(
        [training.Resize(40, 40), training.FixedCrop(30, 30), training.Mirror()]
    )
    names = [
        "image_id", "file_name", "semantic", "instance", "masks", "rles", "polygons", "areas",
        "class_names", "annotation_ids", "rois.mask_targets", "rois.box_targets", "rois.labels",
    ]  # fmt: skip
    for index in range(min(len(dataset), 4)):
        for transform in (lambda sample: sample, crop):
            for name in names:
                yield lambda i=index, t=transform, n=name: attrgetter(n)(t(dataset[i]))
        yield lambda i=index: (s := dataset[i]).mask_targets(s.boxes, np.arange(len(s.boxes)))
    for name in ("image_ids", "classes", "problems", "statistics"):
        yield partial(getattr, dataset, name)


def fuzz(original, count):
    """Any error but our own ends the process."""
    outcomes, store = Counter(), original.with_name("forged")
    for seed in range(count):
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(original, store)
        spoil(store, np.random.default_rng(seed))
        print(f"seed {seed}", file=sys.stderr)
        uses = []
        with contextlib.suppress(workflow.StoreError):
            uses = list(uses_of(workflow.open(store)))
            workflow.verify(store)
        refused = not uses
        for use in uses:
            try:
                use()
            except workflow.WorkflowError:
                refused = True
        outcomes["refused" if refused else "read"] += 1
    return outcomes


if __name__ == "__main__":
    print(json.dumps(fuzz(Path(sys.argv[1]), int(sys.argv[2]))))
