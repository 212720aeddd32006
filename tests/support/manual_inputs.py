"""The input files that the manual's examples name, written in the working folder."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import tifffile
import tool_exports as tools
from tool_exports import fields, write

CLASSES = ["car", "truck", "person"]


def scenes():
    """Ten of the demo's images: each one's entry, and its objects' class indices and points."""
    demo = json.loads(Path("demo/instances.json").read_text())
    for image in demo["images"][:10]:
        own = [a for a in demo["annotations"] if a["image_id"] == image["id"] and not a["iscrowd"]]
        size = image["width"], image["height"]
        outlines = [np.reshape(a["segmentation"], (-1, 2)).clip(0, size) for a in own]
        yield image, [(a["id"] % 3, points) for a, points in zip(own, outlines, strict=True)]


def copy_image(image, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path("demo/images", image["file_name"]), folder)


def write_cvat_zip():
    elements = []
    for image, objects in scenes():
        copy_image(image, Path("cvat/images"))
        shapes = [tools.cvat_polygon(points, label=CLASSES[k]) for k, points in objects]
        same = {key: image[key] for key in ("id", "width", "height")}
        elements.append(tools.cvat_image(*shapes, name=image["file_name"], **same))
    labels = "".join(fields(label=fields(name=name)) for name in CLASSES)
    meta = fields(task=fields(labels=labels))
    write(Path("cvat/annotations.xml"), tools.cvat(*elements, meta=meta))
    shutil.make_archive("cvat-export", "zip", "cvat")


def write_yolo(folder):
    """In Roboflow's layout."""
    paths = {"train": "../train/images", "val": "../valid/images"}
    write(folder / "data.yaml", paths | {"names": CLASSES})
    for image, objects in scenes():
        split = folder / ("train" if image["id"] % 3 else "valid")
        copy_image(image, split / "images")
        size = image["width"], image["height"]
        lines = [" ".join(map(str, [k, *(points / size).flat])) for k, points in objects]
        write((split / "labels" / image["file_name"]).with_suffix(".txt"), "\n".join(lines))


def write_labelme(folder):
    for image, objects in scenes():
        copy_image(image, folder)
        shapes = [tools.shape(CLASSES[k], points.tolist()) for k, points in objects]
        name, size = image["file_name"], {key: image[key] for key in ("height", "width")}
        write((folder / name).with_suffix(".json"), tools.labelme(*shapes, imagePath=name, **size))


def write_label_studio(path):
    tasks = []
    for image, objects in scenes():
        size = image["height"], image["width"]
        results = [
            tools.result(
                "polygon", CLASSES[k], str(n), size, points=(100 * p / size[::-1]).tolist()
            )
            for n, (k, p) in enumerate(objects)
        ]
        tasks.append(
            tools.task(tools.annotation(*results), id=image["id"], image=image["file_name"])
        )
    write(path, tasks)


def write_masks(folder):
    """`images` and `masks`, whose values may be read as classes or as objects."""
    (folder / "masks").mkdir(parents=True)
    for image, objects in scenes():
        copy_image(image, folder / "images")
        mask = np.zeros((image["height"], image["width"]), np.uint8)
        for k, points in objects:
            cv2.fillPoly(mask, [np.int32(points)], k + 1)
        cv2.imwrite(str((folder / "masks" / image["file_name"]).with_suffix(".png")), mask)


def write_things_and_stuff():
    image = {"id": 1, "file_name": "1.jpg", "height": 40, "width": 40}
    for name, category, label, top in [("instances", 1, "person", 0), ("stuff", 92, "banner", 20)]:
        outline = np.ravel(tools.square(0, top, 40, top + 20)).tolist()
        annotation = {"id": category, "image_id": 1, "category_id": category}
        document = {"images": [image], "categories": [{"id": category, "name": label}]}
        annotations = [annotation | {"segmentation": [outline]}]
        write(Path(f"{name}_train2017.json"), document | {"annotations": annotations})


def write_slides(side):
    """Tiled 16-bit TIFFs of bright discs: five with masks in `slides`, and one in `new`."""
    random = np.random.default_rng(0)
    for folder in ("slides/images", "slides/masks", "new"):
        Path(folder).mkdir(parents=True)
    for name in "abcdef":
        mask = np.zeros((side, side), np.uint16)
        for number, centre in enumerate(random.integers(side, size=(12, 2)).tolist(), 1):
            cv2.circle(mask, centre, 8, number, cv2.FILLED)
        pixels = random.integers(500, size=mask.shape, dtype=np.uint16) + np.uint16(3000) * (
            mask > 0
        )
        folder = "new" if name == "f" else "slides/images"
        tifffile.imwrite(f"{folder}/{name}.tif", pixels, tile=(64, 64))
        if name != "f":
            tifffile.imwrite(f"slides/masks/{name}.tif", mask)
