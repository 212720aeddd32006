"""Time tiles of a large image beside small images, rasterio and SAHI. See docs/large-images.md.

python scripts/benchmark.py tiles [--side 12000] [--objects 20000] [--huge-side 30000]

It makes its own inputs, and needs rasterio, shapely and sahi. Reading is timed in CPU seconds,
since it takes one thread; the job and SAHI by the clock. SAHI tries every object on every tile,
and would take over ten minutes at 12,000 a side, so it has --sahi-side, 4,000 by default.
"""

import argparse
import json
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.large_inputs import write_large_input
from benchmarks.measuring import print_comparison, print_machine

import workflow

TILE, OVERLAP = 512, 0.2
TIMED = 300  # tiles, in order
WORKS = {
    "Pixels and masks": ("image", "semantic"),
    "Masks alone": ("semantic",),
    "Masks, boxes and labels": ("semantic", "boxes", "labels"),
}


def build(folder: Path, *arguments: int) -> workflow.Dataset:
    """arguments: for `write_large_input`."""
    annotations = write_large_input(folder, *arguments)
    workflow.run(annotations, folder / "store.zarr", folder / "images", progress=False)
    return workflow.open(folder / "store.zarr")


def read(
    samples: workflow.Dataset, names: tuple[str, ...] = ("image", "semantic", "boxes")
) -> None:
    for sample in samples:
        attrgetter(*names)(sample)


def rasterio_reader(folder: Path) -> Callable[[np.ndarray, bool], None]:
    """Its polygons and their tree are made beforehand, and are not timed."""
    import rasterio
    import shapely
    from rasterio.features import rasterize
    from rasterio.windows import Window

    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    annotations = json.loads((folder / "annotations.json").read_bytes())["annotations"]
    rings = [np.reshape(each["segmentation"][0], (-1, 2)) for each in annotations]
    tree = shapely.STRtree(shapely.polygons(rings))
    # It converts a shapely polygon on every call, so it gets them converted.
    shapes = [
        (polygon.__geo_interface__, each["category_id"])
        for polygon, each in zip(tree.geometries, annotations, strict=True)
    ]

    def read_windows(windows: np.ndarray, with_pixels: bool) -> None:
        with rasterio.open(folder / "images" / "1.tif") as image:
            for x1, y1, x2, y2 in windows.tolist():
                if with_pixels:
                    image.read(window=Window(x1, y1, x2 - x1, y2 - y1))
                near = [shapes[row] for row in np.sort(tree.query(shapely.box(x1, y1, x2, y2)))]
                place = rasterio.Affine.translation(x1, y1)
                rasterize(near, (y2 - y1, x2 - x1), transform=place, dtype="uint8")

    return read_windows


def cpu_times(contenders: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Each one's least CPU seconds. They take turns."""
    times = dict.fromkeys(contenders, float("inf"))
    for name, work in [*contenders.items()] * rounds:
        started = time.process_time()
        work()
        times[name] = min(times[name], time.process_time() - started)
    return times


def compare_reading(folder: Path, sets: Mapping[str, workflow.Dataset], tiles: Any) -> None:
    """sets: to compare with `tiles`, which are of the image in `folder`."""
    theirs = rasterio_reader(folder)
    for order in ("in order", "shuffled"):
        for work, names in WORKS.items():
            chosen = {name: some(each, order) for name, each in {"ours": tiles, **sets}.items()}
            contenders = {
                name: lambda each=each, names=names: read(afresh(each), names)
                for name, each in chosen.items()
            }
            windows = chosen["ours"].windows
            contenders["rasterio"] = lambda w=windows, p="image" in names: theirs(w, p)
            print_comparison(f"{work}, {order}", cpu_times(contenders), len(windows), "a tile")
    for name, each in {"ours": tiles, **sets}.items():
        chosen = afresh(some(each, "in order"))
        tracemalloc.start()
        read(chosen)
        print(f"Peak memory, {name}: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()


def some(samples: Any, order: str) -> Any:
    positions = np.random.default_rng(0).permutation(len(samples))
    return samples[:TIMED] if order == "in order" else samples[positions[:TIMED]]


def afresh(samples: workflow.Dataset) -> workflow.Dataset:
    """Without the pixels that an earlier round decoded. Its tables stay, like rasterio's tree."""
    for _, files in samples._view.opened:
        files.cache = type(files.cache)()
    return samples


def compare_with_sahi(folder: Path, side: int, objects: int) -> None:
    from PIL import Image
    from sahi.slicing import slice_coco

    Image.MAX_IMAGE_PIXELS, annotations = None, write_large_input(folder, side, objects)
    started = time.perf_counter()
    workflow.run(annotations, folder / "store.zarr", folder / "images", progress=False)
    read(tiles := workflow.open(folder / "store.zarr").tiles(TILE, OVERLAP))
    middle = time.perf_counter()
    slice_coco(
        str(annotations), str(folder / "images"), "sliced", str(folder / "sliced"),
        slice_height=TILE, slice_width=TILE, overlap_height_ratio=OVERLAP,
        overlap_width_ratio=OVERLAP,
    )  # fmt: skip
    seconds = {"ours": middle - started, "SAHI's slice_coco": time.perf_counter() - middle}
    print_comparison(f"The job and one pass, {side:,} a side", seconds, len(tiles), "a tile")


def time_predictions(tiles: Any) -> None:
    def predictions() -> Iterator[dict[str, Any]]:
        for tile in tiles:
            scores = np.ones(len(tile.labels))
            yield {
                "labels": tile.labels,
                "scores": scores,
                "boxes": tile.boxes,
                "masks": tile.masks,
            }

    origins = [tile.origin for tile in tiles]
    started = time.process_time()
    results = tiles.to_coco_results(predictions(), origins, merge=False)
    print(f"Making and converting {len(results):,} masks: {time.process_time() - started:.2f} s")
    scores = np.random.default_rng(0).random((tiles.num_classes, TILE, TILE), np.float32)
    labels = tiles[0].semantic
    works = {
        f"Merging them into {len(tiles.merge_results(results)):,}": lambda: tiles.merge_results(
            results
        ),
        "Stitching scores": lambda: list(tiles.stitch([scores] * len(tiles))),
        "Stitching labels": lambda: list(tiles.stitch([labels] * len(tiles))),
        "Finding the empty tiles": lambda: tiles.whole_images.tiles(TILE, keep_empty=False),
    }
    for name, seconds in cpu_times(works, 2).items():
        print(f"{name}: {seconds:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--side", type=int, default=12_000)
    parser.add_argument("--objects", type=int, default=20_000)
    parser.add_argument("--huge-side", type=int, default=30_000)
    parser.add_argument("--sahi-side", type=int, default=4_000)
    given = parser.parse_args()
    density = given.objects / given.side**2
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiles = build(folder / "large", given.side, given.objects).tiles(TILE, OVERLAP)
        each = round(np.mean([len(tile.labels) for tile in some(tiles, "shuffled")]))
        count = min(round(density * given.huge_side**2), 60_000)
        huge = build(folder / "huge", given.huge_side, count).tiles(TILE, OVERLAP)
        sets = {
            f"small images with {each} objects": build(folder / "small", TILE, each, TIMED),
            f"tiles of {given.huge_side:,} a side with {count:,} objects": huge,
        }
        compare_reading(folder / "large", sets, tiles)
        time_predictions(tiles)
        compare_with_sahi(folder / "sahi", given.sahi_side, round(density * given.sahi_side**2))


if __name__ == "__main__":
    main()
