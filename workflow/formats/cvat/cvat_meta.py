"""What a file's <meta> says: its labels, and the frames of its tasks."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from workflow.errors import InputError
from workflow.formats.xml_trees import Element

_STEP = re.compile(r"step\s*=\s*0*([1-9]\d{0,8})")
_CHECKBOX = {"true": True, "false": False}


@dataclass(frozen=True)
class Task:
    """A task, or a job of one. frames: their numbers in the file; None if they are not stated.

    size: the height and width of a video's frames, as text.
    """

    id: str | None = None
    subset: str | None = None
    frames: range | None = None
    size: tuple[str | None, str | None] = (None, None)


@dataclass
class Meta:
    """labels: the classes, in order. keypoints: the names of each skeleton's points.

    input_types: of the attributes, by their label and name.
    """

    labels: list[str] = field(default_factory=list)
    keypoints: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    input_types: dict[tuple[str, str], str] = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)

    def attributes_of(self, element: Element, label: str) -> dict[str, Any]:
        """Its <attribute>s, with checkboxes as booleans and numbers as numbers."""
        attributes: dict[str, Any] = {}
        for each in element.iterchildren("attribute"):
            name, text = each.get("name", ""), each.text or ""
            attributes[name], input_type = text, self.input_types.get((label, name))
            if input_type == "checkbox":
                attributes[name] = _CHECKBOX.get(text.lower(), text)
            elif input_type == "number":
                with suppress(msgspec.DecodeError):
                    attributes[name] = msgspec.json.decode(text, type=int | float)
        return attributes


def read_meta(file: str, element: Element) -> Meta:
    meta = Meta()
    for label in element.iterfind(".//labels/label"):
        name = label.findtext("name") or ""
        if parent := label.findtext("parent"):
            meta.keypoints[parent].append(name)
        elif name:
            meta.labels.append(name)
        for each in label.iterfind("attributes/attribute"):
            meta.input_types[name, each.findtext("name") or ""] = each.findtext("input_type") or ""
    # In a project, the frame numbers of a subset's tasks follow one another.
    offsets: Counter[str | None] = Counter()
    for task in element.iter("task", "job"):
        subset, frames = task.findtext("subset") or None, _frames(file, task)
        if frames is not None:
            offset = offsets[subset]
            offsets[subset] += frames.start + frames.step * len(frames)
            frames = range(frames.start + offset, frames.stop + offset, frames.step)
        sides = (f"original_size/{side}" for side in ("height", "width"))
        height, width = (task.findtext(path) or element.findtext(path) for path in sides)
        meta.tasks.append(Task(task.findtext("id"), subset, frames, (height, width)))
    return meta


def _frames(file: str, task: Element) -> range | None:
    found = _STEP.search(task.findtext("frame_filter") or "")
    step = int(found[1]) if found else 1
    start, stop, size = (_whole(file, task, tag) for tag in ("start_frame", "stop_frame", "size"))
    start = start or 0
    if stop is not None and (size is None or stop > start):
        return range(start, stop + 1, step)
    return None if size is None else range(start, start + size * step, step)


def _whole(file: str, task: Element, tag: str) -> int | None:
    if not (text := (task.findtext(tag) or "").strip()):
        return None
    if not text.isdecimal() or len(text) > 12:
        raise InputError(f"{file}: its <{tag}> {text!r} is not a number of frames. Correct it.")
    return int(text)
