"""Write a COCO sample's outlines as each annotation tool would save them.

The scenes are repeated to any number of images. Files that would be equal are hard links, and the
images are plain grey.
"""

import io
import json
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from benchmarks.inputs import Scene, outlines, resized
from PIL import Image

CLASSES = [f"class{number}" for number in range(1, 81)]
DENSE_SIZE, DENSE_OBJECTS = (2000, 3000), 250  # A VOC mask holds 254 objects.
_NAME = "@name@"
_BITS = np.arange(8)
_PALETTE = ((np.arange(256)[:, None] >> _BITS & 1) << 8 * (_BITS % 3) + 7 - _BITS // 3).sum(1)
_PALETTE = _PALETTE.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]


class Drawn:
    """A scene as tools draw one: each object is its longest polygon, inside the image."""

    def __init__(self, scene: Scene, random: np.random.Generator) -> None:
        self.height, self.width, objects = scene
        self.size = [self.width, self.height]
        self.rings = [max(rings, key=len).clip(0, self.size).round(2) for rings in objects]
        self.rings.sort(key=lambda ring: -cv2.contourArea(ring.astype(np.float32)))
        self.classes = random.integers(len(CLASSES), size=len(objects)).tolist()

    def objects(self) -> Iterator[tuple[str, np.ndarray]]:
        return zip(map(CLASSES.__getitem__, self.classes), self.rings, strict=True)

    @cached_property
    def instances(self) -> np.ndarray:
        mask = np.zeros((self.height, self.width), np.uint8)
        for number, ring in enumerate(self.rings, 1):
            cv2.fillPoly(mask, [ring.round().astype(np.int32)], number)
        return mask


def usual_scenes(sample: Path) -> list[Drawn]:
    random, count = np.random.default_rng(0), len(json.loads(sample.read_bytes())["images"])
    return [Drawn(scene, random) for scene in islice(outlines(sample), count)]


def dense_scenes(sample: Path) -> list[Drawn]:
    """Large images, over which the sample's objects are strewn."""
    random = np.random.default_rng(0)
    objects = (rings for each in outlines(sample) for rings in resized(each, 500, 750, 3)[2])

    def strewn(rings: list[np.ndarray]) -> list[np.ndarray]:
        shift = random.uniform(0, np.subtract(DENSE_SIZE, (500, 750))[::-1])
        return [ring + shift for ring in rings]

    scenes = ((*DENSE_SIZE, list(map(strewn, islice(objects, DENSE_OBJECTS)))) for _ in range(4))
    return [Drawn(scene, random) for scene in scenes]


class Folder:
    """`count` images of the scenes in turn, from the one at `first`."""

    def __init__(self, path: Path, scenes: list[Drawn], count: int, first: int = 0) -> None:
        self.path, self.count = path, count
        self.scenes = [scenes[(first + k) % len(scenes)] for k in range(min(count, len(scenes)))]

    def texts(self, describe: Callable[[Drawn], str]) -> Iterator[tuple[str, str]]:
        """Each image's name and text."""
        texts = list(map(describe, self.scenes))
        for number in range(self.count):
            yield f"{number:06}", texts[number % len(texts)].replace(_NAME, f"{number:06}")

    def write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def write_each(self, pattern: str, describe: Callable[[Drawn], str]) -> None:
        for name, text in self.texts(describe):
            self.write(pattern.format(name), text)

    def link_each(self, pattern: str, encode: Callable[[Drawn], bytes]) -> None:
        paths = [self.path / pattern.format(f"{number:06}") for number in range(self.count)]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        for path, scene in zip(paths, self.scenes, strict=False):
            path.write_bytes(encode(scene))
        for number in range(len(self.scenes), self.count):
            os.link(paths[number % len(self.scenes)], paths[number])


def _jpeg(scene: Drawn) -> bytes:
    return cv2.imencode(".jpg", np.full((scene.height, scene.width, 3), 128, np.uint8))[1].tobytes()


def _png(indices: np.ndarray) -> bytes:
    picture, file = Image.fromarray(indices), io.BytesIO()
    picture.putpalette(_PALETTE.tobytes())
    picture.save(file, "PNG")
    return file.getvalue()


def yolo(folder: Folder) -> None:
    def lines(scene: Drawn) -> bytes:
        return "".join(
            f"{index} {' '.join(f'{number:.6g}' for number in (ring / scene.size).ravel())}\n"
            for index, ring in zip(scene.classes, scene.rings, strict=True)
        ).encode()

    folder.link_each("images/train/{}.jpg", _jpeg)
    folder.link_each("labels/train/{}.txt", lines)
    folder.write("data.yaml", f"train: images/train\nval: images/train\nnames: {CLASSES}\n")


def labelme(folder: Folder) -> None:
    def describe(scene: Drawn) -> str:
        shapes = [
            {"label": name, "points": ring.tolist(), "group_id": None, "shape_type": "polygon"}
            | {"description": "", "flags": {}, "mask": None}
            for name, ring in scene.objects()
        ]
        image = {"imagePath": f"{_NAME}.jpg", "imageData": None}
        size = {"imageHeight": scene.height, "imageWidth": scene.width}
        return json.dumps(
            {"version": "5.5.0", "flags": {}, "shapes": shapes} | image | size, indent=2
        )

    folder.link_each("{}.jpg", _jpeg)
    folder.write_each("{}.json", describe)


def cvat(folder: Folder) -> None:
    def describe(scene: Drawn) -> str:
        shapes = "".join(
            f'    <polygon label="{name}" source="manual" occluded="0" points="'
            f'{";".join(f"{x:.2f},{y:.2f}" for x, y in ring)}" z_order="0">\n    </polygon>\n'
            for name, ring in scene.objects()
        )
        size = f'width="{scene.width}" height="{scene.height}"'
        return f'name="{_NAME}.jpg" {size}>\n{shapes}  </image>\n'

    folder.link_each("images/{}.jpg", _jpeg)
    labels = "".join(f"<label><name>{name}</name><attributes/></label>" for name in CLASSES)
    images = "".join(f'  <image id="{int(name)}" {text}' for name, text in folder.texts(describe))
    folder.write(
        "annotations.xml",
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        f"  <meta><task><size>{folder.count}</size><mode>annotation</mode>"
        f"<labels>{labels}</labels></task></meta>\n{images}</annotations>\n",
    )


def label_studio(folder: Folder) -> None:
    def describe(scene: Drawn) -> str:
        results = [
            {"id": f"region{number}", "type": "polygonlabels", "from_name": "label"}
            | {"to_name": "image", "image_rotation": 0}
            | {"original_width": scene.width, "original_height": scene.height}
            | {"value": {"points": (100 * ring / scene.size).tolist(), "polygonlabels": [name]}}
            for number, (name, ring) in enumerate(scene.objects())
        ]
        annotation = {"id": 1, "completed_by": 1, "result": results, "was_cancelled": False}
        task = {"annotations": [annotation], "data": {"image": f"/data/local-files/?d={_NAME}.jpg"}}
        return json.dumps(task, separators=(",", ":"))[1:]

    tasks = ",".join(f'{{"id":{int(name) + 1},{text}' for name, text in folder.texts(describe))
    folder.link_each("images/{}.jpg", _jpeg)  # A task without shapes does not give its size.
    folder.write("tasks.json", f"[{tasks}]")
    labels = "".join(f'<Label value="{name}"/>' for name in CLASSES)
    folder.write(
        "config.xml",
        '<View><Image name="image" value="$image"/>'
        f'<PolygonLabels name="label" toName="image">{labels}</PolygonLabels></View>',
    )


def _voc_xml(scene: Drawn, with_polygons: bool = False) -> str:
    objects = ""
    for name, ring in scene.objects():
        corners = np.append(ring.min(axis=0) + 1, ring.max(axis=0)).round().astype(int)
        box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
        points = (f"<x{k}>{x}</x{k}><y{k}>{y}</y{k}>" for k, (x, y) in enumerate(ring, 1))
        polygon = f"<polygon>{''.join(points)}</polygon>"
        objects += (
            f"  <object><name>{name}</name><pose>Unspecified</pose><truncated>0</truncated>"
            f"<difficult>0</difficult><bndbox>{box}</bndbox>"
            f"{polygon * with_polygons}</object>\n"
        )
    size = f"<width>{scene.width}</width><height>{scene.height}</height><depth>3</depth>"
    head = f"<filename>{_NAME}.jpg</filename><size>{size}</size>"
    return f"<annotation>\n  {head}\n{objects}</annotation>\n"


def voc_polygons(folder: Folder) -> None:
    folder.link_each("JPEGImages/{}.jpg", _jpeg)
    folder.write_each("Annotations/{}.xml", lambda scene: _voc_xml(scene, with_polygons=True))


def semantic_masks(folder: Folder) -> None:
    """In VOC's layout, which Datumaro reads."""

    def classes(scene: Drawn) -> bytes:
        return _png(np.uint8([0, *np.add(scene.classes, 1)])[scene.instances])

    folder.link_each("SegmentationClass/{}.png", classes)
    colours = zip(["background", *CLASSES], _PALETTE.tolist(), strict=False)
    folder.write("labelmap.txt", "".join(f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in colours))
    names = "".join(f"{number:06}\n" for number in range(folder.count))
    folder.write("ImageSets/Segmentation/default.txt", names)


def instance_masks(folder: Folder) -> None:
    """With the class masks too, without which Datumaro does not read them."""
    semantic_masks(folder)
    folder.link_each("SegmentationObject/{}.png", lambda scene: _png(scene.instances))


def voc(folder: Folder) -> None:
    instance_masks(folder)
    folder.write_each("Annotations/{}.xml", _voc_xml)
