"""DALI's CPU pipeline for SSD300, on one thread.

Run by benchmark_training.py with the Python of an environment that has DALI. For each line that it
reads, a pipeline's name and a number of batches, it prints the seconds that those took.
"""

import sys
import time

from nvidia.dali import fn, math, pipeline_def, types

BATCH = 32
MEAN = [123.0, 117.0, 104.0]
FILTERS = [
    int(kind)
    for kind in (
        types.INTERP_LINEAR, types.INTERP_TRIANGULAR, types.INTERP_NN, types.INTERP_CUBIC,
        types.INTERP_LANCZOS3,
    )
]  # fmt: skip


def sometimes(low: float, high: float, otherwise: float):
    coin = fn.random.coin_flip()
    return coin * fn.random.uniform(range=(low, high)) + (1 - coin) * otherwise


@pipeline_def(
    batch_size=BATCH, num_threads=1, device_id=None, seed=0, exec_async=False, exec_pipelined=False,
    exec_dynamic=False, prefetch_queue_depth=1,
)  # fmt: skip
def ssd(annotations: str, folder: str, is_whole_recipe: bool):
    files, boxes, labels = fn.readers.coco(
        file_root=folder,
        annotations_file=annotations,
        ratio=True,
        ltrb=True,
        shuffle_after_epoch=True,
    )
    boxes = math.clamp(boxes, 0.0, 1.0)  # Its crop refuses a box that leaves the image.
    if is_whole_recipe:
        ratio, x, y = sometimes(1, 4, 1), *(fn.random.uniform(range=(0, 1)) for _ in "xy")
        boxes = fn.bbox_paste(boxes, ratio=ratio, paste_x=x, paste_y=y, ltrb=True)
    start, size, boxes, labels = fn.random_bbox_crop(
        boxes, labels, aspect_ratio=[0.5, 2], scaling=[0.3, 1], bbox_layout="xyXY",
        thresholds=[0, 0.1, 0.3, 0.5, 0.7, 0.9], num_attempts=50, total_num_attempts=300,
        quiet=True,
    )  # fmt: skip
    if is_whole_recipe:
        # Its paste is for GPUs only. A slice that leaves the image is padded, with no canvas.
        start, size = start * ratio - fn.stack(x, y) * (ratio - 1), size * ratio
        images = fn.slice(
            fn.decoders.image(files), start, size, out_of_bounds_policy="pad", fill_values=MEAN
        )
        kind = fn.reinterpret(fn.random.choice(FILTERS), dtype=types.INTERP_TYPE)
    else:
        images, kind = fn.decoders.image_slice(files, start, size), types.INTERP_LINEAR
    images = fn.resize(images, size=(300, 300), interp_type=kind, antialias=False)
    images = fn.color_twist(
        images, brightness=sometimes(0.875, 1.125, 1), contrast=sometimes(0.5, 1.5, 1),
        saturation=sometimes(0.5, 1.5, 1), hue=sometimes(-36, 36, 0),
    )  # fmt: skip
    flip = fn.random.coin_flip()
    images = fn.crop_mirror_normalize(images, mean=MEAN, mirror=flip, output_layout="CHW")
    return images, fn.bb_flip(boxes, ltrb=True, horizontal=flip), labels


if __name__ == "__main__":
    pipelines = {name: ssd(*sys.argv[1:3], name == "preset") for name in ("preset", "plain")}
    for line in sys.stdin:
        name, batches = line.split()
        started = time.perf_counter()
        for _ in range(int(batches)):
            pipelines[name].run()
        print(time.perf_counter() - started, flush=True)
