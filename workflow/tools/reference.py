"""Compare a store's merged masks with pycocotools', as stock Zarr reads them.

This shares no code with the reader of annotations, the renderer or the store's own reader, so a
bug in those cannot hide itself. It takes from the store only its settings, its classes, and
which annotations it reports as left out.
"""

import gzip
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from workflow.errors import InputError, StoreError, WorkflowError
from workflow.io.urls import scrubbed, shown
from workflow.problems import LEFT_OUT
from workflow.wording import counted, some_of


@dataclass(frozen=True)
class Comparison:
    """Image ids, by outcome. skipped: images with geometry that pycocotools cannot render."""

    equal: list[Any]
    different: list[Any]
    skipped: list[Any]

    def summary(self, annotations: str) -> str:
        """Return a message that the masks are equal. Raise if some differ, or none was compared."""
        if self.different:
            raise StoreError(
                f"The masks differ from pycocotools' in {counted(len(self.different), 'image')} "
                f"of {len(self.different) + len(self.equal):,}: ids "
                f"{some_of(list(map(repr, self.different)))}. Check that the store was made "
                f"from {annotations} alone."
            )
        if not self.equal:
            raise WorkflowError("Nothing was compared. Verify the store without --against.")
        return f"The masks of {counted(len(self.equal), 'image')} equal pycocotools'."


def compare_with_pycocotools(
    store: str, annotations: str, count: int | None, among: list[int] | None = None
) -> Comparison:
    """Compare `count` random images, or all if None. annotations: the path of one COCO file.

    among: the positions to choose from; by default all.
    """
    try:
        from pycocotools import mask as coco_mask
    except ImportError:
        raise WorkflowError("--against needs pycocotools: pip install pycocotools.") from None
    with _reading(store):
        root: Any = zarr.open_group(store if "://" in store else Path(store), mode="r")
        if "masks" not in root:
            raise StoreError("The store has no masks to compare. Verify it without --against.")
        arrays = dict(root["masks"].arrays())
        ids, problems = _json_lists(root["images/id"]), _json_lists(root["input/problems"])
        heights, widths = root["images/height"][:], root["images/width"][:]
    described = root.attrs["mask_workflow"]
    settings = described["job"]["settings"]
    if settings.get("masks.rasteriser", "pycocotools") != "pycocotools":
        raise StoreError(
            "The store was made with another masks.rasteriser than pycocotools. Verify it without "
            "--against."
        )
    classes = {_key(entry["category_id"]): entry for entry in described["classes"]}
    left_out = {problem["position"] for problem in problems if problem["kind"] in LEFT_OUT}
    sizes, entries, names = _load(annotations, left_out)
    renamed = settings.get("masks.rename", {})
    by_name = {
        each["name"]: each for each in described["classes"] if each["name"] in renamed.values()
    }
    for key, name in names.items():
        if renamed.get(name, name) in by_name:
            classes[key] = by_name[renamed.get(name, name)]

    outcome = Comparison([], [], [])
    positions = range(len(ids)) if among is None else among
    for index in sorted(random.sample(positions, min(count or len(ids), len(positions)))):
        own, size = entries[_key(ids[index])], (heights.item(index), widths.item(index))
        if size != sizes.get(_key(ids[index])) or any(
            _key(entry.get("category_id")) not in classes for entry in own
        ):
            outcome.different.append(ids[index])
            continue
        try:
            masks = [_render(coco_mask, entry, *size, settings) for entry in own]
        except Exception:  # pycocotools raises no narrower type.
            outcome.skipped.append(ids[index])
            continue
        expected = _paint(masks, own, classes, settings, size, arrays["semantic"].fill_value)
        with _reading(store):
            stored = {name: array[index, : size[0], : size[1], 0] for name, array in arrays.items()}
        is_equal = all(
            np.array_equal(mask, expected[name].astype(mask.dtype)) for name, mask in stored.items()
        )
        (outcome.equal if is_equal else outcome.different).append(ids[index])
    return outcome


@contextmanager
def _reading(store: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:  # Each codec and each file system has its own types.
        cause = scrubbed(str(error) or type(error).__name__, store, {})
        raise StoreError(
            f"{shown(store)}: Zarr cannot read it ({cause}). Unless the connection failed, it was "
            "written wrongly: rebuild it with --overwrite."
        ) from None


def _key(value: Any) -> str:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    return str(value).removesuffix(".0")


def _json_lists(column: Any) -> list[Any]:
    texts = (column[row].tobytes().rstrip(b"\0") for row in range(column.shape[0]))
    return [item for text in texts for item in json.loads(text)]


def _load(
    path: str, left_out: set[int]
) -> tuple[dict[str, tuple[int, int]], dict[str, list[dict]], dict[str, str]]:
    """Read a COCO file. Returns images' sizes and annotations, and categories' names, by id."""
    if "://" in path:
        raise InputError("--against takes a file on this machine. Download it first.")
    try:
        content = Path(path).expanduser().read_bytes()
        document = json.loads(gzip.decompress(content) if path.endswith(".gz") else content)
        sizes = {_key(i["id"]): (int(i["height"]), int(i["width"])) for i in document["images"]}
        names = {_key(c["id"]): str(c.get("name")) for c in document.get("categories") or ()}
        entries = defaultdict(list)
        for position, entry in enumerate(document["annotations"]):
            if "segments_info" in entry:
                raise ValueError("it is a panoptic file, which pycocotools does not render")
            if position not in left_out:
                entries[_key(entry["image_id"])].append(entry)
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: cannot be read as plain COCO ({error!r}). --against takes the one instances "
            "file that the store was made from."
        ) from None
    return sizes, entries, names


def _render(
    coco_mask: Any, entry: dict, height: int, width: int, settings: dict
) -> NDArray[np.bool_]:
    """One annotation's mask, (height, width)."""
    shape = entry.get("segmentation") or []
    if isinstance(shape, list):
        shape = [polygon for polygon in shape if len(polygon) >= 6]  # Shorter ones read as boxes.
        if not shape and settings["objects.missing_mask"] == "box":
            if (entry.get("attributes") or {}).get("rotation"):
                raise ValueError("pycocotools has no rotated boxes")
            x, y, w, h = entry["bbox"]
            shape = [[x, y, x, y + h, x + w, y + h, x + w, y]]
        if not shape:
            return np.zeros((height, width), np.bool_)
        shape = coco_mask.merge(coco_mask.frPyObjects(shape, height, width))
    elif isinstance(shape["counts"], list):
        shape = coco_mask.frPyObjects(shape, height, width)
    return coco_mask.decode(shape).astype(np.bool_)


def _paint(
    masks: list[NDArray],
    entries: list[dict],
    classes: dict,
    settings: dict,
    size: tuple[int, int],
    fill: int,
) -> dict[str, NDArray[np.int64]]:
    """Both merged masks, (H, W), with -1 for the ignore index. masks: each bool (H, W)."""
    overlap, crowd_rule = settings["masks.overlap"], settings["objects.crowd"]
    own = [classes[_key(entry["category_id"])] for entry in entries]
    things = [not each["is_stuff"] for each in own]
    crowds = [
        is_thing
        and any(entry.get(flag) in (1, "1") for flag in ("iscrowd", "ignore"))
        and crowd_rule != "object"
        for entry, is_thing in zip(entries, things, strict=True)
    ]

    def painting_priority(index: int) -> tuple:
        if overlap == "smallest":
            return things[index], not crowds[index], -int(masks[index].sum())
        return things[index], own[index]["label"] if overlap == "highest-label" else 0

    semantic, instance, depth = np.full(size, fill, np.int64), *np.zeros((2, *size), np.int64)
    for index in sorted(range(len(masks)), key=painting_priority):
        is_ignored = crowds[index] and crowd_rule == "ignore"
        semantic[masks[index]] = -1 if is_ignored else own[index]["label"]
        instance[masks[index]] = (index + 1) * things[index]
        depth += masks[index] & things[index]
    if overlap == "ignore":
        semantic[depth > 1] = instance[depth > 1] = -1
    return {"semantic": semantic, "instance": instance}
