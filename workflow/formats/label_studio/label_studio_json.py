"""Label Studio's list of tasks."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import msgspec

from workflow import limits
from workflow.errors import InputError
from workflow.formats.documents import Category, Document
from workflow.formats.heads import first_keys
from workflow.formats.image_places import find_images
from workflow.formats.label_studio import regions
from workflow.formats.label_studio.task_records import (
    Annotation,
    Result,
    Task,
    choose_annotation,
    is_cancelled,
    read_tasks,
)
from workflow.formats.shapes.drawings import Drawing, DrawnFormat, piece_of
from workflow.formats.shapes.geometry import as_box
from workflow.formats.source import Source
from workflow.formats.values import Invalid
from workflow.ids import Id
from workflow.problems import Kind

_OWN_KEY = re.compile(
    rb'"(?:(?:from_name|to_name|was_cancelled|completed_by|completions|file_upload|lead_time'
    rb"|annotator|imageDataURL|(?:polygon|rectangle|brush|ellipse|bitmask|keypoint)labels"
    rb'|original_width)"\s*:|(?:result|predictions)"\s*:\s*\[|data"\s*:\s*\{|format"\s*:\s*"rle")'
)
_LIKE_AN_IMAGE = re.compile(r"^/data/|\.(?:jpe?g|png|bmp|tiff?|webp|gif|avif|jp2)(?:$|\?)", re.I)
_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=([^&]*)")
_UPLOAD = re.compile(r"/data/upload/(?:\d+/)?")
_UNSCALED = b"2"  # starts a piece that is a result's value, as its image's size is not known yet

_Image = tuple[Id | None, tuple[Any, Any]]  # its id, and its height and width if they are known
_Place = tuple[str | None, int]  # of an image in its task: a result's to_name and item_index


class LabelStudio(DrawnFormat):
    name = "label-studio"
    title = "Label Studio JSON"
    suffixes = (".json",)
    applies_exif = True

    def recognises(self, source: Source) -> bool:
        head = source.head
        is_like = head.startswith(b"[") and bool(_OWN_KEY.search(head))
        return is_like and not {b"category_id", b"bbox", b"segmentation"} & set(first_keys(head))

    def cut(self, source: Source) -> Document:
        reader = _Reader(source)
        for task in read_tasks(source):
            reader.add_task(task)
        document = reader.document
        if not document.images.count and document.annotations.count:
            raise InputError(
                f"{source.name}: none of its tasks has been annotated. Cancelled annotations and "
                "predictions are left out, so submit annotations and export again."
            )
        document.categories = [Category(None, name) for name in reader.labels]
        find_images(source, document, ["images"])
        return document

    def read(self, piece: bytes, height: int, width: int) -> Any:
        if piece.startswith(_UNSCALED):
            return Drawing([regions.read_shape(msgspec.json.decode(piece[1:]), height, width)])
        return super().read(piece, height, width)


class _Reader:
    """labels: of the objects so far."""

    def __init__(self, source: Source) -> None:
        self._source, self.document = source, Document(is_fully_annotated=True)
        self.labels: dict[str, None] = {}

    def add_task(self, task: Task) -> None:
        annotations = task.annotations or task.completions or []
        chosen = choose_annotation(annotations)
        others = [
            (each, Kind.CANCELLED if is_cancelled(each) else Kind.SUPERSEDED)
            for each in annotations
            if each is not chosen
        ]
        predictions = [each for each in task.predictions or () if isinstance(each, Annotation)]
        others += [(each, Kind.PREDICTION) for each in predictions]
        images: dict[_Place, _Image] = {}
        if chosen is None:
            self.document.add_annotation(None, None, id=task.id, left_out=Kind.UNANNOTATED)
        else:
            own = _regions(chosen)
            images = self._add_images(task, own, [chosen, *(each for each, _ in others)])
            for results in own:
                self._add_region(*images[_place(results[0])], results)
        for annotation, kind in others:
            for results in _regions(annotation):
                image, _ = images.get(_place(results[0]), (None, None))
                self.document.add_annotation(image, None, id=results[0].id, left_out=kind)

    def _add_images(
        self, task: Task, own: list[list[Result]], annotations: list[Annotation]
    ) -> dict[_Place, _Image]:
        """Add the images that the first annotation is on. The others may tell their sizes.

        own: its regions. Returns the image at each place.
        """
        data, results = task.data or {}, annotations[0].result or []
        drawn = dict.fromkeys(_place(each[0]) for each in own)
        keys = {name: self._key_of(task, name) for name, _ in drawn or [(None, 0)]}
        sizes: dict[tuple[str, int], tuple[Any, Any]] = {}
        for annotation in annotations:
            for each in annotation.result or ():
                if each.original_width and (key := keys.get(each.to_name, keys.get(None))):
                    size = each.original_height, each.original_width
                    sizes.setdefault((key, each.item_index or 0), size)
        urls = {
            (key, index): url
            for key in keys.values()
            for index, url in enumerate(data[key] if isinstance(data[key], list) else [data[key]])
        }
        metadata = {key: value for key, value in data.items() if key not in keys.values()}
        of_regions = {each[0].id for each in own} - {None}
        metadata |= _fields_of([each for each in results if each.id not in of_regions])
        if task.meta:
            metadata["meta"] = task.meta
        images: dict[tuple[str, int], _Image] = {}
        for number, (item, url) in enumerate(urls.items()):
            name, size = _file_name(str(url)), sizes.get(item, (None, None))
            id = name if task.id is None else task.id if len(urls) == 1 else f"{task.id}/{number}"
            self.document.add_image(id, name, *size, metadata=metadata)
            images[item] = id, size
        return {(name, n): images.get((keys[name], n), (None, (None, None))) for name, n in drawn}

    def _key_of(self, task: Task, to_name: str | None) -> str:
        """The key in a task's `data` of the image that results name so."""
        data = task.data or {}
        texts = {key: value for key, value in data.items() if _first_text(value)}
        if to_name in texts:
            return to_name
        keys = [key for key in texts if _LIKE_AN_IMAGE.search(_first_text(texts[key]))] or list(
            texts
        )
        if len(keys) == 1 or (to_name is None and "image" in keys):
            return keys[0] if len(keys) == 1 else "image"
        which = f"which of {', '.join(map(repr, keys))} is" if keys else "where"
        raise InputError(
            f"{self._source.name}: task {task.id!r}: its data do not show {which} its image. Give "
            f"the image the key {to_name or 'image'!r} in each task's data, or name the file's "
            "format with --format."
        )

    def _add_region(self, image: Id | None, size: Any, results: list[Result]) -> None:
        """results: all those of one id. The first has the geometry."""
        value, labels = results[0].value, _labels_of(results)
        columns: dict[str, Any] = {"id": results[0].id}
        try:
            if image is None:
                raise Invalid(f"its item_index {results[0].item_index} is no image of its task")
            if not regions.has_area(kind := regions.kind_of(value) or "", value):
                columns["left_out"] = Kind.NO_AREA
            elif not labels:
                raise Invalid("it has no label")
            else:
                columns |= _geometry(kind, value, *size)
                self.labels[labels[0]] = None
        except Invalid as error:
            columns["invalid"] = str(error)
        attributes = _fields_of(results) if len(results) > 1 else {}
        if len(labels) > 1:
            attributes["labels"], columns["noted"] = labels, Kind.SEVERAL_LABELS
        if results[0].meta:
            attributes["meta"] = results[0].meta
        label = labels[0] if labels else None
        self.document.add_annotation(
            image, label, score=results[0].score, attributes=attributes or None, **columns
        )


def _geometry(kind: str, value: regions.Value, height: Any, width: Any) -> dict[str, Any]:
    """The arguments of `add_annotation` that say where a region is."""
    if not all(type(side) is int and 0 < side <= limits.MAX_SIDE for side in (height, width)):
        return {"piece": _UNSCALED + msgspec.json.encode(value), "is_box": kind == "height"}
    if kind == "height" and not value.get("rotation"):
        return {"box": as_box(regions.read_rectangle(value, height, width))}
    piece = piece_of(regions.read_shape(value, height, width))
    return {"piece": piece, "is_box": True} if kind == "height" else {"piece": piece}


def _is_region(result: Result) -> bool:
    return isinstance(result.value, dict) and regions.kind_of(result.value) is not None


def _place(result: Result) -> _Place:
    return result.to_name, result.item_index or 0


def _regions(annotation: Annotation) -> list[list[Result]]:
    """The results of each region, with one that has its geometry first."""
    found: list[list[Result]] = []
    by_id: dict[Any, list[Result]] = {}
    rest = []
    for each in annotation.result or ():
        if not _is_region(each):
            rest.append(each)
        elif each.id in by_id and _is_same_region(by_id[each.id][0], each):
            by_id[each.id].append(each)
        else:
            found.append([each])
            by_id[each.id] = found[-1]
    for each in rest:
        if each.id is not None and each.id in by_id and isinstance(each.value, dict):
            by_id[each.id].append(each)
    return found


def _is_same_region(one: Result, other: Result) -> bool:
    """Scripts that import regions may give them all one id, or none."""
    keys = (regions.kind_of(one.value), "x", "y")
    return _place(one) == _place(other) and all(
        one.value.get(k) == other.value.get(k) for k in keys
    )


def _labels_of(results: list[Result]) -> list[str]:
    labels = [
        str(label)
        for result in results
        for key, listed in result.value.items()
        if key.endswith("labels") and isinstance(listed, list)
        for label in listed
        if label not in ("", None)
    ]
    return list(dict.fromkeys(labels)) if len(labels) > 1 else labels


def _fields_of(results: Iterable[Result]) -> dict[str, Any]:
    """The choices, texts, numbers and the like in these results, by the name of their control."""
    return {
        str(each.from_name): each.value[key]
        for each in results
        if isinstance(each.value, dict)
        for key in ("choices", "text", "number", "rating", "taxonomy", "datetime")
        if key in each.value
    }


def _first_text(value: Any) -> str:
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, str) else ""


def _file_name(url: str) -> str:
    """The path of an image within Label Studio's storage, a bucket or a server."""
    if found := _LOCAL_FILE.search(url):
        return unquote(found[1]).lstrip("/")
    if found := _UPLOAD.search(url):
        return unquote(url[found.end() :].partition("?")[0])
    scheme, mark, rest = url.partition("://")
    if not mark:
        return unquote(url).lstrip("/")
    path = rest.partition("/")[2]
    return unquote(path.partition("?")[0]) if scheme in ("http", "https") else path
