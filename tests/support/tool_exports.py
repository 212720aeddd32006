"""Write small LabelMe, CVAT and Label Studio files, with encoders that share no product code."""

import base64
import io
import json
from itertools import groupby

import numpy as np
from PIL import Image


def encoded(pixels, kind="PNG", **options):
    """An image's file, in base64."""
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def square(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def filled(height, width, left, top, right, bottom):
    mask = np.zeros((height, width), bool)
    mask[top:bottom, left:right] = True
    return mask


def names_of(dataset, index=0):
    return [dataset.classes[label] for label in dataset[index].labels]


def kinds_of(dataset):
    return sorted(problem.kind.value for problem in dataset.problems)


def shape(label, points, kind="polygon", group=None, **fields):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind} | fields


def labelme(*shapes, height=30, width=40, **fields):
    return {
        "version": "5.7.0", "flags": {}, "shapes": list(shapes), "imagePath": "a.png",
        "imageData": None, "imageHeight": height, "imageWidth": width,
    } | fields  # fmt: skip


def tag(tag_name, content="", **attributes):
    listed = "".join(f' {key}="{value}"' for key, value in attributes.items())
    return f"<{tag_name}{listed}>{content}</{tag_name}>\n"


def fields(**texts):
    return "".join(tag(name, text) for name, text in texts.items())


def cvat(*elements, task="", meta=None):
    labels = fields(labels=fields(label=fields(name="dog")) + fields(label=fields(name="cat")))
    meta = fields(task=task + labels) if meta is None else meta
    return tag("annotations", fields(version="1.1", meta=meta) + "".join(elements))


def cvat_image(*shapes, **attributes):
    defaults = {"id": 0, "name": "a.png", "width": 40, "height": 30}
    return tag("image", "".join(shapes), **defaults | attributes)


def cvat_polygon(points, content="", **attributes):
    text = ";".join(f"{x},{y}" for x, y in points)
    return tag("polygon", content, points=text, **{"label": "cat"} | attributes)


def cvat_mask(bitmap, left, top, **attributes):
    runs = [0] * int(bitmap[0, 0]) + [len(list(run)) for _, run in groupby(bitmap.ravel())]
    height, width = bitmap.shape
    box = {"left": left, "top": top, "width": width, "height": height}
    return tag("mask", rle=str(runs)[1:-1], **{"label": "cat"} | box | attributes)


def brush_stream(rgba, sizes=(3, 4, 8, 16)):
    """Label Studio's bytes for an image (H, W, 4). Values that do not repeat share a packet."""
    values, packets = np.ravel(rgba).tolist(), []
    for value, run in groupby(values):
        count = len(list(run))
        if count == 1 and packets and not packets[-1][0] and len(packets[-1][1]) < 2 ** sizes[-1]:
            packets[-1][1].append(value)
            continue
        for start in range(0, count, 2 ** sizes[-1]):
            packets.append((count > 1, [value] * min(count - start, 2 ** sizes[-1])))
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in sizes)
    for repeats, own in packets:
        which = next(k for k, size in enumerate(sizes) if len(own) <= 2**size)
        bits += f"{repeats:b}{which:02b}{len(own) - 1:0{sizes[which]}b}"
        bits += "".join(f"{value:08b}" for value in (own[:1] if repeats else own))
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


def result(kind, label="cat", id=None, size=(50, 200), **value):
    """kind: such as `polygon`. Without a label, it is of the control that has none."""
    name = f"{kind}labels" if label else kind
    return {
        "id": id, "type": name, "from_name": name, "to_name": "image", "image_rotation": 0,
        "original_height": size and size[0], "original_width": size and size[1],
        "value": value | ({name: [label]} if label else {}),
    }  # fmt: skip


def annotation(*results, **fields):
    return {"result": list(results), "was_cancelled": False, "ground_truth": False} | fields


def task(*annotations, id=1, image="a.png", **fields):
    return {"id": id, "annotations": list(annotations), "data": {"image": image}} | fields
