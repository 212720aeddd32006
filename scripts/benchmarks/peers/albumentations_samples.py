"""Training samples from AlbumentationsX, fed by the quickest decoders of JPEG and of masks."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import albumentations as A
import numpy as np
import simplejpeg
from rlemasklib import RLEMask


def stored_masks(annotations: Path) -> list[tuple[dict, list[RLEMask]]]:
    """Each image's masks, rasterised beforehand as ours are."""
    document, masks = json.loads(annotations.read_bytes()), defaultdict(list)
    sizes = {image["id"]: (image["height"], image["width"]) for image in document["images"]}
    for entry in document["annotations"]:
        size = sizes[entry["image_id"]]
        parts = [RLEMask.from_polygon(np.array(ring), size) for ring in entry["segmentation"]]
        masks[entry["image_id"]].append(RLEMask.union(parts))
    return [(image, masks[image["id"]]) for image in document["images"]]


def samples(annotations: Path, folder: Path, kind: str, side: int) -> Iterator[dict]:
    """Endless and shuffled. Other images come from the last ones, which are decoded already."""
    mixing = {
        "mosaic": [A.Mosaic(target_size=(side, side), cell_shape=(side, side), p=1)],
        "copy-paste": [A.CopyAndPaste(p=1)],
    }
    compose = A.Compose(
        [
            *mixing.get(kind, []),
            A.Affine((0.5, 1.5), (-0.1, 0.1), rotate=(-15, 15), fill=114, p=1),
            A.HorizontalFlip(),
            A.HueSaturationValue(p=1),
        ],
        telemetry=False,
    )
    # Transposed, since it decodes by columns and Albumentations wants rows.
    images = [(image, [mask.T for mask in masks]) for image, masks in stored_masks(annotations)]
    random, recent = np.random.default_rng(0), deque(maxlen=8)
    while True:
        image, masks = images[random.integers(len(images))]
        bitmaps = np.zeros((len(masks), image["height"], image["width"]), np.uint8)
        for mask, bitmap in zip(masks, bitmaps, strict=True):
            mask.decode_into(bitmap.T, 1)
        pixels = simplejpeg.decode_jpeg((folder / image["file_name"]).read_bytes())
        recent.append(given := {"image": pixels, "masks": bitmaps})
        others = [recent[k] for k in random.integers(len(recent), size=3)]
        if kind == "mosaic":
            given = given | {"mosaic_metadata": others}
        elif kind == "copy-paste":
            objects = [{"image": others[0]["image"], "mask": m} for m in others[0]["masks"][::2]]
            given = given | {"copy_paste_metadata": objects}
        yield compose(**given)
