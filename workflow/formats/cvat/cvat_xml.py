"""CVAT for images 1.1, and CVAT for video 1.1."""

import reprlib
from array import array
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from workflow import limits
from workflow.errors import InputError
from workflow.fields import encode_fields
from workflow.formats.cvat.cvat_meta import Meta, Task, read_meta
from workflow.formats.cvat.cvat_shapes import Area, geometry_of, read_keypoints, read_shape
from workflow.formats.documents import Category, Document
from workflow.formats.heads import root_tag
from workflow.formats.image_places import find_images
from workflow.formats.shapes.drawings import DrawnFormat
from workflow.formats.shapes.geometry import read_coordinates
from workflow.formats.source import Source
from workflow.formats.splits import choose_split, plain_split, require_named_split
from workflow.formats.texts import Excerpts
from workflow.formats.values import FLAGS, Invalid
from workflow.formats.xml_trees import Element, stream
from workflow.ids import Id
from workflow.kernels.ragged import ranges_of
from workflow.problems import Kind


class Cvat(DrawnFormat):
    name = "cvat"
    title = "CVAT 1.1 XML"
    suffixes = (".xml",)
    names_splits = True
    applies_exif = True

    def recognises(self, source: Source) -> bool:
        return root_tag(source.head) == b"annotations"

    def cut(self, source: Source) -> Document:
        if not self.recognises(source):
            raise InputError(
                f"{source.name}: this is not CVAT's XML, whose root is <annotations>. Name its "
                "format with --format, or leave that out."
            )
        reader = _Reader(source)
        document = reader.read()
        # Subsets are different images even where their names are alike, as frames' are.
        subsets = {name: number for number, name in enumerate(reader.subsets)}
        if not subsets:
            require_named_split(source.name, source.name, source.split)
        chosen = choose_split(source.name, subsets, source.split) if subsets else None
        if sum(reader.subsets.values()) > 1:  # Their names differ only in spelling.
            document = _Reader(source, chosen).read()
        document.split = chosen
        folders = [f"images/{chosen}", "images", chosen] if chosen else ["images"]
        find_images(source, document, folders)
        return document


class _Member(NamedTuple):
    """One shape. area: None if it has none. columns: for `add_annotation`."""

    label: str
    area: Area | None
    columns: dict[str, Any]


class _Reader:
    """subsets: whether each of the file's is read. Of several, that is `only`, if it is given."""

    def __init__(self, source: Source, only: str | None = None) -> None:
        self._source, self._only = source, only
        self._document, self._meta = Document(is_fully_annotated=True), Meta()
        self.subsets: dict[str, bool] = {}
        self._labels: dict[str, int] = {}
        self._ids: set[Id] = set()
        self._tasks: list[str | None] = []  # each image's
        self._frames: dict[str | None, dict[int, Id]] = {}  # by task
        self._groups: dict[tuple[Id, str], list[_Member]] = defaultdict(list)
        self._attributes: dict[tuple, dict[str, Any]] = {}
        self._count = 0
        self._pieces, self._ends = bytearray(), array("q")  # A list would be copied once more.

    def read(self) -> Document:
        for element in stream(self._source, ("meta", "image", "track")):
            if element.tag == "image":
                self._read_image(element)
            elif element.tag == "track":
                self._read_track(element)
            else:
                self._meta = read_meta(self._source.name, element)
                for label in self._meta.labels:
                    self._category(label)
        if not self._ids:
            self._list_videos()
        self._add_groups()
        self._tell_tasks_apart()
        places = ranges_of(np.append(0, self._ends).astype(np.int64))
        self._pieces.append(0)
        self._document.annotations["piece"] = Excerpts(
            np.frombuffer(self._pieces, np.uint8), places
        )
        keypoints = self._meta.keypoints
        self._document.categories = [
            Category(id, name, fields=encode_fields({"keypoints": keypoints[name]}))
            if name in keypoints
            else Category(id, name)
            for name, id in self._labels.items()
        ]
        return self._document

    def _task_of(self, element: Element) -> Task:
        id, tasks = element.get("task_id"), self._meta.tasks
        if len(tasks) == 1:
            return tasks[0]
        return next((each for each in tasks if each.id == id), Task(id))

    def _is_wanted(self, subset: str | None, task: Task) -> bool:
        if not (subset := subset or task.subset or "default" * (len(self._meta.tasks) > 1)):
            return True
        if subset not in self.subsets:
            if self._only is not None:
                self.subsets[subset] = subset == self._only
            elif (chosen := self._source.split) is not None:
                self.subsets[subset] = plain_split(subset) == plain_split(chosen)
            else:
                self.subsets[subset] = not self.subsets
        return self.subsets[subset]

    def _category(self, label: str) -> int:
        return self._labels.setdefault(label, len(self._labels) + 1)

    def _add_image(self, id: Id, name: str, size: Any, task: str | None, **columns: Any) -> Id:
        """Returns the id that it gets. The tasks of a project may number their images alike."""
        id = f"{task}/{id}" if id in self._ids else id
        self._ids.add(id)
        self._tasks.append(task)
        self._document.add_image(id, name, *size, **columns)
        return id

    def _tell_tasks_apart(self) -> None:
        """Where images of several tasks have one name, put each in a folder for its task."""
        names = self._document.images.get("file_name", [])
        if len(set(self._tasks)) > 1:
            counts = Counter(name for name, _ in set(zip(names, self._tasks, strict=True)))
            for row, name in enumerate(names):
                if counts[name] > 1:
                    names[row] = f"task_{self._tasks[row]}/{name}"

    def _read_image(self, image: Element) -> None:
        subset = image.get("subset")
        if not self._is_wanted(subset, Task() if subset else self._task_of(image)):
            self._count += len(image)
            return
        name, number = image.get("name", ""), image.get("id", "")
        tags = {
            (label := tag.get("label", "")): self._meta.attributes_of(tag, label)
            for tag in image.iterchildren("tag")
        }
        id = self._add_image(
            int(number) if number.isdecimal() and len(number) < 19 else number or name,
            name, (image.get("height"), image.get("width")), image.get("task_id"),
            metadata={"tags": tags} if tags else None,
        )  # fmt: skip
        for element in image:
            if element.tag != "tag":
                self._add_shape(id, element, element)
            self._count += 1
        self._add_groups()

    def _list_videos(self) -> None:
        """List every task's frames, also where it has no track."""
        for task in self._meta.tasks:
            if task.size[0] and self._is_wanted(None, task):
                self._frames_of(task)

    def _frames_of(self, task: Task) -> dict[int, Id]:
        """The image of each of a video's frames, which are listed on first use."""
        if task.id not in self._frames:
            if len(task.frames or ()) + len(self._ids) > limits.MAX_FRAMES:
                raise InputError(
                    f"{self._source.name}: its videos have over {limits.MAX_FRAMES:,} frames, the "
                    "limit. Export them one job at a time."
                )
            self._frames[task.id] = {n: self._add_frame(n, task) for n in task.frames or ()}
        return self._frames[task.id]

    def _add_frame(self, number: int, task: Task) -> Id:
        return self._add_image(number, f"frame_{number:06d}", task.size, task.id)

    def _read_track(self, track: Element) -> None:
        if not self._ids:
            self._list_videos()
        task = self._task_of(track)
        if not self._is_wanted(track.get("subset"), task):
            self._count += len(track)
            return
        frames, step, due = self._frames_of(task), task.frames.step if task.frames else None, None
        for element in track:
            if element.tag != "attribute":
                text = element.get("frame", "")
                frame = int(text) if text.isdecimal() and len(text) < 19 else -1
                if task.frames is None and frame >= 0 and frame not in frames:
                    frames[frame] = self._add_frame(frame, task)
                is_shown = FLAGS[element.get("outside")] != 1
                if due is not None and due in frames and frame > due:
                    self._add_invalid(frames[due], element, (
                        f"its track has no shape from frame {due} until frame {frame}. Frames "
                        "between keyframes are not interpolated, so export as CVAT for images"
                    ))  # fmt: skip
                if is_shown and frame in frames:
                    self._add_shape(frames[frame], element, track)
                elif is_shown:
                    complaint = f"its frame {reprlib.repr(text)} is not one of its task's"
                    self._add_invalid(None, element, complaint)
                due = frame + step if is_shown and step else None
            self._count += 1

    def _add(
        self, image: Id | None, category: int | None, piece: bytes = b"", **columns: Any
    ) -> None:
        self._document.add_annotation(image, category, **columns)
        self._pieces += piece
        self._ends.append(len(self._pieces))

    def _add_invalid(self, image: Id | None, element: Element, complaint: str) -> None:
        clause = f"the <{element.tag}> at line {element.sourceline}: {complaint}"
        self._add(image, None, position=self._count, invalid=clause)

    def _add_shape(self, image: Id, element: Element, owner: Element) -> None:
        """owner: the element that has its label and group, which is itself or its track."""
        label, group = owner.get("label", ""), owner.get("group_id", "0")
        columns: dict[str, Any] = {"position": self._count}
        try:
            area = read_shape(element)
            if area is not None and not label:
                raise Invalid("it has no label")
            z_order = element.get("z_order", "0")
            columns["z_order"] = 0 if z_order == "0" else read_coordinates(element, "z_order")[0]
            if element.tag == "skeleton":
                columns["keypoints"] = read_keypoints(element, self._meta.keypoints.get(label, ()))
        except Invalid as error:
            return self._add_invalid(image, element, str(error))
        columns["attributes"] = self._attributes_of(element, owner, label)
        if group in ("0", ""):
            self._add_object(image, [_Member(label, area, columns)])
        else:
            self._groups[image, group].append(_Member(label, area, columns))

    def _attributes_of(self, element: Element, owner: Element, label: str) -> dict[str, Any]:
        """Shapes without attributes of their own share a dict."""
        track = None if owner is element else owner.get("id")
        key = element.get("occluded"), owner.get("source"), owner.get("group_id"), track
        if (attributes := self._attributes.get(key)) is None:
            attributes = self._attributes[key] = {"occluded": FLAGS[key[0]] == 1}
            attributes |= {"source": key[1]} if key[1] else {}
            for name, text in ("group_id", key[2]), ("track_id", track):
                if text and text.isdecimal() and len(text) < 19:
                    attributes[name] = int(text)
        return attributes | self._meta.attributes_of(element, label) if len(element) else attributes

    def _add_groups(self) -> None:
        for (image, _), members in self._groups.items():
            self._add_object(image, members)
        self._groups.clear()

    def _add_object(self, image: Id, members: list[_Member]) -> None:
        """Add one shape, or a group. The largest gives the label, and a skeleton the keypoints."""
        add, areas = self._add, [m.area for m in members if m.area is not None]
        solid, keypoints = [], None
        for each in members:
            if each.area is not None:
                solid.append(each)
            elif areas and keypoints is None and "keypoints" in each.columns:
                keypoints = each.columns["keypoints"]
            else:
                position, category = each.columns["position"], self._labels.get(each.label)
                add(image, category, position=position, left_out=Kind.NO_AREA)
        if not solid:
            return
        largest = solid[0]
        try:
            if len(solid) > 1:
                largest = max(zip(solid, areas, strict=True), key=lambda pair: pair[1].area())[0]
        except Invalid as error:
            return add(image, None, position=largest.columns["position"], invalid=str(error))
        columns = largest.columns | geometry_of(areas, [m.columns["z_order"] for m in solid])
        if keypoints:
            columns["keypoints"] = keypoints
        add(image, self._category(largest.label), **columns)
