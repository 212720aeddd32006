"""Make masks from a tool's files with supervision, Datumaro or the tool's own converter.

python tool_readers.py READER FOLDER OUTPUT

Each image gets its masks as PNGs. It prints the images and the seconds, without imports.
"""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

Masks = Iterator[tuple[np.ndarray, ...]]  # for each image: semantic, and perhaps instance
OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


def with_semantic(instance: np.ndarray, classes: Iterable[int]) -> tuple[np.ndarray, ...]:
    table, labels = np.zeros(256, np.uint8), np.add(list(classes), 1)
    table[1 : len(labels) + 1] = labels
    return cv2.LUT(instance := instance.astype(np.uint8, copy=False), table), instance


def from_rles(rles: Iterable[dict], height: int, width: int) -> np.ndarray:
    instance = np.zeros((height, width), np.uint8, order="F")
    for number, rle in enumerate(rles, 1):
        np.copyto(instance, number, where=coco_mask.decode(rle).view(bool))
    return cv2.transpose(instance.T)


def from_detections(sv, dataset) -> Masks:
    for detections in dataset.annotations.values():
        masks = detections.mask
        instance = np.zeros((1, 1) if masks is None else masks.shape[1:], np.uint8)
        for row in range(len(detections)):
            if isinstance(masks, sv.CompactMask):
                crop, (x, y) = masks.crop(row), masks.offsets[row]
                instance[y : y + crop.shape[0], x : x + crop.shape[1]][crop] = row + 1
            else:
                np.copyto(instance, row + 1, where=masks[row])
        yield with_semantic(instance, detections.class_id)


def supervision_yolo(sv, folder: Path) -> Masks:
    paths = [str(folder / name) for name in ("images/train", "labels/train", "data.yaml")]
    dataset = sv.DetectionDataset.from_yolo(*paths, force_masks=True, compact_masks=True)
    return from_detections(sv, dataset)


def supervision_labelme(sv, folder: Path) -> Masks:
    return from_detections(sv, sv.DetectionDataset.from_labelme(str(folder), str(folder), True))


def supervision_voc(sv, folder: Path) -> Masks:
    paths = [str(folder / name) for name in ("JPEGImages", "Annotations")]
    return from_detections(sv, sv.DetectionDataset.from_pascal_voc(*paths, force_masks=True))


def datumaro_cvat(datumaro, folder: Path) -> Masks:
    """CVAT exports its masks this way too."""
    dataset = datumaro.Dataset.import_from(str(folder / "annotations.xml"), "cvat")
    for item in dataset.transform("polygons_to_masks"):
        instance = from_rles((each.rle for each in item.annotations), *item.media.size)
        yield with_semantic(instance, (each.label for each in item.annotations))


def datumaro_voc(format: str, datumaro, folder: Path) -> Masks:
    for item in datumaro.Dataset.import_from(str(folder), format):
        masks = [each for each in item.annotations if each.type == datumaro.AnnotationType.mask]
        if not masks:
            yield ()
            continue
        values, table = masks[0].index_mask, np.zeros(256, np.uint8)
        values = np.asarray(values() if callable(values) else values, np.uint8)
        table[[each.index for each in masks]] = [each.label for each in masks]
        yield (cv2.LUT(values, table), values) if masks[-1].group else (values,)


def ultralytics(utils, folder: Path) -> Masks:
    for path in sorted(folder.glob("images/train/*")):
        width, height = utils.exif_size(Image.open(path))
        text = Path(utils.img2label_paths([str(path)])[0]).read_text()
        rows = [np.array(line.split(), np.float32) for line in text.splitlines()]
        polygons = [row[1:].reshape(-1, 2) * (width, height) for row in rows]
        instance, order = np.zeros((height, width), np.uint8), []
        if rows:
            instance, order = utils.polygons2masks_overlap((height, width), polygons)
        yield with_semantic(instance, (rows[row][0] for row in order))


def labelme(utils, folder: Path) -> Masks:
    values: dict[str, int] = defaultdict(lambda: len(values) + 1)
    for path in sorted(folder.glob("*.json")):
        file = json.loads(path.read_bytes())
        own = {shape["label"]: values[shape["label"]] for shape in file["shapes"]}
        size = file["imageHeight"], file["imageWidth"]
        yield tuple(m.astype(np.uint8) for m in utils.shapes_to_label(size, file["shapes"], own))


def label_studio(converter, folder: Path) -> Masks:
    """Its converter makes masks of brushes only, so polygons go through its COCO export."""
    config = (folder / "config.xml").read_text()
    own = converter.Converter(config, str(OUTPUT), download_resources=False)
    own.convert_to_coco(str(folder / "tasks.json"), str(OUTPUT), is_dir=False)
    document, by_image = json.loads((OUTPUT / "result.json").read_bytes()), defaultdict(list)
    for entry in document["annotations"]:
        by_image[entry["image_id"]].append(entry)
    for image in document["images"]:
        entries, size = by_image[image["id"]], (image["height"] or 1, image["width"] or 1)
        rles = (coco_mask.frPyObjects(each["segmentation"], *size)[0] for each in entries)
        yield with_semantic(from_rles(rles, *size), (each["category_id"] for each in entries))


READERS: dict[str, tuple[str, Callable[..., Masks]]] = {
    "supervision-yolo": ("supervision", supervision_yolo),
    "supervision-labelme": ("supervision", supervision_labelme),
    "supervision-voc": ("supervision", supervision_voc),
    "datumaro-cvat": ("datumaro", datumaro_cvat),
    "datumaro-voc": ("datumaro", partial(datumaro_voc, "voc_instance_segmentation")),
    "datumaro-masks": ("datumaro", partial(datumaro_voc, "voc_segmentation")),
    "ultralytics": ("ultralytics.data.utils", ultralytics),
    "labelme": ("labelme.utils", labelme),
    "label-studio-sdk": ("label_studio_sdk.converter", label_studio),
}

if __name__ == "__main__":
    (module, read), FOLDER, OUTPUT = READERS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3])
    OUTPUT.mkdir(parents=True)
    os.environ.update(OFFLINE, YOLO_CONFIG_DIR=str(OUTPUT))
    library = import_module(module)
    cv2.setNumThreads(0)
    started, images = time.perf_counter(), 0
    for images, masks in enumerate(read(library, FOLDER), 1):
        for kind, mask in enumerate(masks):
            cv2.imwrite(f"{OUTPUT}/{images}-{kind}.png", mask)
    print(images, time.perf_counter() - started)
