"""Labels that are fixed elsewhere: in a well-known set, a Caffe label map or another store."""

import csv
import re
from dataclasses import dataclass, field
from importlib import resources
from typing import NamedTuple, Self

from workflow import limits
from workflow.errors import InputError
from workflow.formats.documents import Category
from workflow.formats.source import Source
from workflow.ids import Id, canonical
from workflow.io import local
from workflow.io.files import InputFile

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}]|[^\s{}:,;#]+""")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")


class LabelEntry(NamedTuple):
    """key: what a label map's `name` says, or a store's category id."""

    label: int
    name: str
    key: Id
    is_stuff: bool = False


@dataclass(frozen=True)
class LabelMap:
    """is_caffe: its keys may be class names, or ids of classes that it has no name for.

    is_a_selection: classes that it lacks are left out, where otherwise they are invalid.
    synonyms: its own name for a class, by another.
    """

    name: str
    classes: list[LabelEntry]
    is_caffe: bool = False
    is_a_selection: bool = False
    synonyms: dict[str, str] = field(default_factory=dict)

    @classmethod
    def built_in(cls, name: str, first: int) -> Self:
        """name: one of LABEL_SETS. first: the lowest label of a class."""
        text = local.read_text(resources.files("workflow") / "presets" / f"{name}.csv")
        rows = list(csv.DictReader(text.splitlines()))
        classes = [
            LabelEntry(label, row["name"], int(row["coco_id"]), row.get("kind") == "stuff")
            for label, row in enumerate(rows, first)
        ]
        synonyms = {row["coco_name"]: row["name"] for row in rows if "coco_name" in row}
        return cls(name, classes, is_a_selection=name == "voc21", synonyms=synonyms)

    @classmethod
    def from_caffe(cls, file: InputFile, first: int) -> Self:
        """first: the lowest label of a class. Caffe's 0 is background."""
        source = Source(file)
        classes = []
        for number, item in enumerate(_items(source.text()), 1):
            label = item.get("label", item.get("id", ""))
            if (
                "name" not in item
                or not re.fullmatch(r"\d{1,9}", label)
                or int(label) > limits.MAX_LABEL
            ):
                raise InputError(
                    f"{source.name}: item {number} needs a name, and a label from 0 to "
                    f"{limits.MAX_LABEL:,}. Correct it."
                )
            if int(label) > 0:
                name = item.get("display_name", item["name"])
                classes.append(LabelEntry(int(label) - 1 + first, name, canonical(item["name"])))
        if not classes:
            raise InputError(
                f"{source.name}: this is neither a label map nor a store. For masks.labels, give a "
                'file of item { name: "cat" label: 1 } entries.'
            )
        return cls(source.name, classes, is_caffe=True)

    def labels_for(self, categories: list[Category]) -> list[set[int]]:
        """The labels that each category could have: by its name, or its id to break ties."""
        by_name: dict[str, list[LabelEntry]] = {}
        by_key: dict[str, list[LabelEntry]] = {}
        for entry in self.classes:
            by_name.setdefault(entry.name, []).append(entry)
            if self.is_caffe:
                by_key.setdefault(str(entry.key), []).append(entry)
        found = []
        for category in categories:
            own_id = canonical(category.id or 0)
            nameless = [each for each in by_key.get(str(own_id), []) if each.name == str(each.key)]
            name = self.synonyms.get(category.name, category.name)
            named = by_name.get(name) or by_key.get(name) or nameless
            exact = [each for each in named if canonical(each.key) == own_id]
            found.append({each.label for each in exact or named})
        return found


def _items(text: str) -> list[dict[str, str]]:
    """The fields of each `item { ... }` of protobuf's text format."""
    items: list[dict[str, str]] = []
    depth, key = 0, None
    for token in _TOKEN.findall(text):
        if token in ("{", "}"):
            depth, key = depth + (1 if token == "{" else -1), None
            items += [{}] if token == "{" and depth == 1 else []
        elif depth == 1 and not token.startswith("#"):
            if key is not None:
                items[-1][key] = _unquote(token)
            key = token if key is None else None
    return items


def _unquote(token: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]

    if token[0] not in "\"'":
        return token
    return _ESCAPE.sub(unescape, token[1:-1].encode()).decode(errors="replace")
