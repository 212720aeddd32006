"""Write large aerial-like images with many small objects, and their COCO file.

python scripts/benchmarks/large_inputs.py FOLDER --side 12000 --objects 20000

The same arguments give the same files. Memory does not grow with the side.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

CLASSES = {"building": 0.7, "car": 0.25, "pool": 0.049, "helipad": 0.001}  # each with its share
_TEXTURE = 2048  # pixels a side; it repeats


def texture(bands: int, dtype: str, seed: int) -> NDArray:
    """(_TEXTURE, _TEXTURE, bands) of shapes and noise, which compress as aerial images do."""
    random = np.random.default_rng(seed)

    def layer(cells: int) -> NDArray:
        return cv2.resize(random.random((cells, cells), np.float32), (_TEXTURE, _TEXTURE))

    shared = 0.4 * layer(16) + 0.3 * layer(256) + 0.03 * layer(_TEXTURE)
    unit = np.stack([shared + 0.25 * layer(32) for _ in range(bands)], axis=2)
    return (unit * (1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max)).astype(dtype)


def write_tiff(path: Path, side: int, values: NDArray, tile: int, **options: Any) -> None:
    """values: a `texture`. tile: its side, or 0 for strips, which are made in memory."""

    def part(top: int, left: int, size: int) -> NDArray:
        rows, columns = (np.arange(start, start + size) % _TEXTURE for start in (top, left))
        return (
            values[rows][:, columns]
            if _TEXTURE % size
            else values[rows[0] :, columns[0] :][:size, :size]
        )

    def tiles() -> Iterator[NDArray]:
        starts = range(0, side, tile)
        return (part(top, left, tile) for top in starts for left in starts)

    bands = values.shape[2]
    options |= {"photometric": "rgb" if bands == 3 else "minisblack", "bigtiff": side > 20_000}
    options |= {"planarconfig": "contig"} if bands > 1 else {}
    if tile:
        shape = (side, side, bands)[: 2 + (bands > 1)]
        tifffile.imwrite(
            path, tiles(), shape=shape, dtype=values.dtype, tile=(tile, tile), **options
        )
    else:
        tifffile.imwrite(path, part(0, 0, side).squeeze(), **options)


def annotations(image_id: int, side: int, count: int, seed: int) -> list[dict[str, Any]]:
    """Polygons of eight vertices, 10 to 80 pixels across, in no order of place."""
    random = np.random.default_rng([seed, image_id])
    angles = (np.arange(8) + random.random((count, 8))) * np.pi / 4
    radii = random.uniform(7, 40, (count, 1)) * random.uniform(0.7, 1, (count, 8))
    centres = random.uniform(0, side, (count, 1, 2))
    offsets = radii[..., None] * np.stack([np.cos(angles), np.sin(angles)], axis=2)
    vertices = (centres + offsets).clip(0, side).round(2)
    low, high = vertices.min(axis=1), vertices.max(axis=1)
    boxes = np.hstack([low, high - low]).round(2).tolist()
    labels = random.choice(len(CLASSES), count, p=list(CLASSES.values())).tolist()
    return [
        {
            "id": image_id * count + number, "image_id": image_id, "category_id": label + 1,
            "bbox": box, "area": round(box[2] * box[3] * 0.6, 2), "iscrowd": 0,
            "segmentation": [polygon.ravel().tolist()],
        }
        for number, (label, box, polygon) in enumerate(zip(labels, boxes, vertices, strict=True))
    ]  # fmt: skip


def write_large_input(
    folder: Path, side: int = 12_000, objects: int = 20_000, images: int = 1, *, bands: int = 3,
    dtype: str = "uint8", tile: int = 256, compression: str = "zlib", seed: int = 0, **options: Any,
) -> Path:  # fmt: skip
    """Write `annotations.json` and `images/`, and return the former. options: for tifffile.

    Each image has objects of its own. Their files are links to one, to spare the disk.
    """
    (folder / "images").mkdir(parents=True)
    paths = [folder / "images" / f"{number}.tif" for number in range(1, images + 1)]
    write_tiff(
        paths[0], side, texture(bands, dtype, seed), tile, compression=compression, **options
    )
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    document = {
        "images": [
            {"id": number, "file_name": path.name, "height": side, "width": side}
            for number, path in enumerate(paths, 1)
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)],
        "annotations": [
            each for n in range(1, images + 1) for each in annotations(n, side, objects, seed)
        ],
    }
    (path := folder / "annotations.json").write_text(json.dumps(document))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("folder", type=Path)
    for name in ("side", "objects", "images", "bands", "tile", "seed"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("dtype", "compression"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--predictor", action="store_true")
    print(write_large_input(**vars(parser.parse_args())))
