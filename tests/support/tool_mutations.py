"""Mutate LabelMe, CVAT and Label Studio files, and require of each a store or our own error.

test_fuzzing.py runs this in a process whose kernels check their bounds.
"""

import copy
import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import tool_exports as made
from distributed import Client
from mutations import ODD_VALUES, mutate_text, places
from tool_exports import fields, square, tag

import workflow
from workflow.tasks.cluster.local_clusters import thread_cluster

ODD_TEXTS = ["", "x", "-1", "0", "0.5", "1e7", "-1e7", "1e300", "9" * 30, "nan", "inf", "1,2", "²"]
BITMAP = np.tri(6, 8, dtype=bool)
RGBA = np.uint8(BITMAP[..., None] * [9, 0, 0, 200])
POINTS = square(1, 1, 7, 5)


def sources():
    shapes = [
        made.shape("a", POINTS, group=1, score=0.5, difficult=False, attributes={"k": 1}),
        made.shape("b", [[3, 3], [5, 4]], "circle"),
        made.shape("a", [[2, 2], [9, 7]], "mask", 1, mask=made.encoded(BITMAP)),
        made.shape("_background_", [[2, 2], [4, 4]], "rectangle"),
    ]
    yield "json", made.labelme(*shapes, height=6, width=8, imageData=made.encoded(RGBA))

    regions = [
        made.result("brush", "a", "p", (6, 8), rle=made.brush_stream(RGBA)),
        made.result("bitmask", "a", "q", (6, 8), imageDataURL=made.encoded(RGBA)),
        made.result("polygon", "a", "r", (6, 8), points=square(10, 10, 90, 90)),
        made.result("rectangle", "b", "s", (6, 8), x=9, y=9, width=50, height=50, rotation=9),
        made.result("ellipse", "b", "t", (6, 8), x=50, y=50, radiusX=30, radiusY=20, rotation=9),
    ]
    for own in regions[:2], regions[2:]:
        done = made.annotation(*own, created_at="2024-01-01T00:00:00Z")
        yield "json", [made.task(done, made.annotation(created_at=1), predictions=[done])]
    values = [each["value"] | {"original_width": 8, "original_height": 6} for each in regions[2:]]
    yield "json", [{"image": "a.png", "id": 1, "label": values, "annotation_id": 1}]

    elements = [
        made.cvat_polygon(POINTS, tag("attribute", "1", name="k"), group_id=1, z_order=2),
        made.cvat_mask(BITMAP, 1, -1, group_id=1, z_order=0),
        tag("ellipse", label="dog", cx=3, cy=3, rx=2, ry=1, rotation=9, z_order=1),
        tag("box", label="dog", xtl=1, ytl=1, xbr=5, ybr=5, rotation=9, group_id=1),
        tag("skeleton", tag("points", label="a", points="1,1"), label="dog", group_id=1),
    ]
    yield "xml", made.cvat(made.cvat_image(*elements, height=6, width=8))
    frames = [made.cvat_polygon(POINTS, frame=2 * k, outside=k // 2) for k in range(3)]
    video = fields(size=3, start_frame=0, stop_frame=4, frame_filter="step=2")
    video += fields(original_size=fields(width=8, height=6))
    yield "xml", made.cvat(tag("track", "".join(frames), id=0, label="cat"), task=video)

    outline = "".join(fields(pt=fields(x=x, y=y)) for x, y in POINTS)
    entry = fields(object=fields(name="a", deleted=0, polygon=outline))
    yield "xml", fields(annotation=fields(imagesize=fields(nrows=6, ncols=8)) + entry)


def mutate(content, random):
    way, is_xml = random.integers(6), isinstance(content, str)
    if way == 0:
        return mutate_text(content if is_xml else json.dumps(content), random)
    if is_xml:
        values = list(re.finditer(r'(?<==")[^"]*|(?<=>)[^<\n]+', content))
        value = values[random.integers(len(values))]
        return content[: value.start()] + random.choice(ODD_TEXTS) + content[value.end() :]
    content = copy.deepcopy(content)
    choices = list(places(content, 9))
    container, key = choices[random.integers(len(choices))]
    container[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
    if way == 1:
        del container[key]
    return json.dumps(content)


def main(folder, rounds, first=0):
    outcomes, originals = Counter(), list(sources())
    with thread_cluster(1) as cluster, Client(cluster) as client:
        for seed in range(first, first + rounds):
            random, (suffix, content) = (
                np.random.default_rng(seed),
                originals[seed % len(originals)],
            )
            path = made.write(folder / f"a.{suffix}", mutate(content, random))
            config = {
                "masks.rasteriser": str(random.choice(["pycocotools", "opencv", "pillow"])),
                "objects.invalid": str(random.choice(["stop", "skip"])),
                "targets.rois": "none",
            }
            shutil.rmtree(folder / "out", ignore_errors=True)
            try:
                workflow.run(path, folder / "out", None, config, client, progress=False)
                for sample in workflow.open(folder / "out"):
                    assert len(sample.masks) == len(sample.attributes)
                outcomes["read"] += 1
            except workflow.InputError:
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
