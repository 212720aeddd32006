"""A small synthetic data set: images of shapes, with their COCO annotations."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.errors import WorkflowError
from workflow.io.filesystems import Files
from workflow.io.staging import new_files, write_files
from workflow.kernels.image.opencv import cv2

SHEET: dict[str, Any] = {"ids": [8, 2, 3, 16], "size": 320}  # Every eighth image has a crowd.

_IMAGES = 48
_ANNOTATIONS = "instances.json"
_DESCRIPTION = "mask-workflow demo"
# Each class's category id, number of corners, inner radius and BGR colour.
_SHAPES = {
    "triangle": (1, 3, 1.0, (70, 90, 225)),
    "square": (2, 4, 1.0, (90, 190, 80)),
    "star": (5, 10, 0.45, (50, 200, 240)),
    "disc": (9, 32, 1.0, (220, 140, 70)),
}


def write_demo_data(folder: Path) -> tuple[Path, Path]:
    """Write the data set in `folder`. Returns the annotation file and the images' folder."""
    random = np.random.default_rng(0)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    files: dict[str, bytes] = {}
    for image_id in range(1, _IMAGES + 1):
        height, width = random.integers(160, 320, 2).tolist()
        image = np.empty((height, width, 3), np.uint8)
        image[:] = np.linspace(random.integers(20, 90, 3), random.integers(20, 90, 3), width)
        drawn = [_draw_crowd(image, random)] if image_id % 8 == 0 else []
        # Large shapes are drawn first, as the default overlap rule paints them.
        radii = np.sort(random.uniform(14, 60, random.integers(1, 6)))[::-1]
        drawn += [_draw_shape(image, radius, random) for radius in radii]
        for annotation in drawn:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **annotation})
        name = f"{image_id:04}.jpg"
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
        files[f"images/{name}"] = cv2.imencode(".jpg", image)[1].tobytes()
    document = {
        "info": {"description": _DESCRIPTION},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": shape[0], "name": name} for name, shape in _SHAPES.items()],
    }
    files = {_ANNOTATIONS: json.dumps(document).encode()} | files
    try:
        with new_files(folder, files, lambda: _require_free(folder)) as staging:
            write_files(staging, files.items())
    except OSError as error:
        raise WorkflowError(
            f"{folder}: cannot write the demo: {error.strerror}. Name another folder."
        ) from None
    return folder / _ANNOTATIONS, folder / "images"


def next_steps(folder: Path, store: str, sheet: Path) -> str:
    return f"""
Open {sheet} to see the result. Try next:
  mask-workflow info {shlex.quote(store)}
  mask-workflow export {shlex.quote(store)} -o {shlex.quote(str(folder / "masks"))} --format png
  mask-workflow run YOUR_INSTANCES.json -o train.zarr --images YOUR_IMAGES

and in Python:
  import workflow
  sample = workflow.open({store!r})[0]
  sample.image, sample.semantic, sample.boxes, sample.rois.mask_targets"""


def _require_free(folder: Path) -> None:
    """Raise if the demo would replace files that are not an earlier demo's."""
    earlier = Files(str(folder)).read(_ANNOTATIONS) if (folder / _ANNOTATIONS).is_file() else b""
    taken = [name for name in (_ANNOTATIONS, "images", "sheet.png") if (folder / name).exists()]
    if taken and _DESCRIPTION.encode() not in earlier:
        raise WorkflowError(f"{folder}: the demo would replace its {taken[0]}. Name a new folder.")


def _draw_shape(
    image: NDArray[np.uint8], radius: float, random: np.random.Generator
) -> dict[str, Any]:
    category, corners, inner, colour = list(_SHAPES.values())[random.integers(len(_SHAPES))]
    centre = random.uniform(0.2, 0.8, 2) * image.shape[1::-1]
    angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
    radii = radius * np.where(np.arange(corners) % 2, inner, 1)
    outline = centre + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outline = outline.round(2)
    # OpenCV puts whole coordinates at pixel centres, and takes them here in sixteenths.
    sixteenths = ((outline - 0.5) * 16).round().astype(np.int32)
    cv2.fillPoly(image, [sixteenths], colour, cv2.LINE_AA, shift=4)
    return {
        "category_id": category,
        "iscrowd": 0,
        "bbox": [*outline.min(axis=0), *np.ptp(outline, axis=0).round(2)],
        "segmentation": [outline.ravel().tolist()],
    }


def _draw_crowd(image: NDArray[np.uint8], random: np.random.Generator) -> dict[str, Any]:
    """A swarm of small discs, annotated as one uncompressed RLE."""
    category, _, _, colour = _SHAPES["disc"]
    mask = np.zeros(image.shape[:2], np.uint8)
    for x, y in (random.uniform(0.25, 0.75, (30, 2)) * image.shape[1::-1]).astype(int).tolist():
        cv2.circle(mask, (x, y), 6, 1, cv2.FILLED)
    image[mask > 0] = colour
    edges = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=0))
    runs = np.diff(edges, prepend=0, append=mask.size)
    return {
        "category_id": category,
        "iscrowd": 1,
        "bbox": cv2.boundingRect(mask),
        "segmentation": {"size": mask.shape, "counts": runs.tolist()},
    }
