"""Print the seconds that DALI's COCO reader takes for a file's merged masks, on one thread.

Run by benchmark.py with the Python of an environment that has DALI.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from nvidia.dali import fn, pipeline_def

BATCH = 32


@pipeline_def(batch_size=BATCH, num_threads=1, device_id=None, prefetch_queue_depth=1)
def masks(annotations: str, folder: str):
    return fn.readers.coco(file_root=folder, annotations_file=annotations, pixelwise_masks=True)[3]


if __name__ == "__main__":
    images = json.loads(Path(sys.argv[1]).read_bytes())["images"]
    batches = -(-len(images) // BATCH)
    with tempfile.TemporaryDirectory() as folder:
        for image in images:  # The reader does not decode them.
            Path(folder, Path(image["file_name"]).name).write_bytes(b"0")
        pipeline = masks(sys.argv[1], folder)
        pipeline.build()
        times = []
        for _ in range(3):
            started = time.perf_counter()
            for _ in range(batches):
                pipeline.run()
            times.append(time.perf_counter() - started)
    print(min(times) * len(images) / (batches * BATCH))
