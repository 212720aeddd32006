"""Read a YOLO data set's YAML file: its classes, and where each split's images are."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from workflow import limits
from workflow.errors import InputError
from workflow.formats.listings import is_within, joined
from workflow.formats.source import Source
from workflow.formats.splits import splits_named_in
from workflow.io.files import InputFile

SPLITS = ("train", "val", "valid", "validation", "test", "minival")
_LARGEST = 4 << 20  # bytes
_MOST_KEYPOINTS = 1024
_NULLS = ("", "~", "null", "None")


@dataclass(frozen=True)
class Description:
    """names: by class; None if nothing lists them. splits: each one's folders and lists of images.

    root: its `path`. keypoints: how many a line has, and the values of each.
    fields: for each class, its keypoints' names and mirror images.
    """

    file: InputFile
    names: dict[int, str] | None = None
    splits: dict[str, list[str]] = field(default_factory=dict)
    root: str = ""
    task: str = ""
    keypoints: tuple[int, int] = (0, 0)
    fields: dict[int, dict[str, Any]] = field(default_factory=dict)

    def exact_places(self, entry: str) -> list[str]:
        """Where a split's entry leads from `path`, and from the file's folder."""
        own = posixpath.dirname(self.file.path)
        return [joined(own, self.root, entry), joined(own, entry)]

    def places(self, entry: str, inside: str | None) -> list[str]:
        """Where a split's entry may lead, the likeliest first. inside: a folder to prefer."""
        own = posixpath.dirname(self.file.path)
        paths = self.exact_places(entry)
        paths += self.exact_places(entry.removeprefix("../"))  # Roboflow's ../ is one too many.
        paths += stale_places(own, posixpath.join(self.root, entry))
        return sorted(paths, key=lambda path: inside is not None and not is_within(path, inside))


def stale_places(folder: str, path: str) -> Iterator[str]:
    """Where in `folder` a path from another machine may be: each ending that keeps its split."""
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    first = len(parts) - 1 - bool(splits_named_in("".join(parts[-2:-1])))
    return (joined(folder, *parts[start:]) for start in range(first + 1))


def read_description(file: InputFile) -> Description | None:
    """None if this is the YAML of something else."""
    content = _load(file)
    if not isinstance(content, dict) or not content.keys() & {"names", "nc"}:
        return None
    content = {key: value for key, value in content.items() if value not in _NULLS}
    if "masks_dir" in content:
        raise InputError(
            f"{file.name}: its masks_dir means PNG masks of classes, not text labels. Give the "
            "folder of one split's masks, with --format semantic-masks."
        )
    splits = {
        key: _texts(file, key, value if isinstance(value, list) else [value])
        for key, value in content.items()
        if key in SPLITS
    }
    if not splits and not content.keys() & {"names"}:  # A model's file has `nc` too.
        return None
    names, keypoints = _names(file, content), _keypoints(file, content.get("kpt_shape"))
    [root], [task] = (_texts(file, key, [content.get(key, "")]) for key in ("path", "task"))
    return Description(file, names, splits, root, task, keypoints, _fields(file, content, names))


def _load(file: InputFile) -> Any:
    import yaml

    source = Source(file)
    if source.size > _LARGEST:
        raise InputError(f"{file.name}: it is over {_LARGEST:,} bytes, the limit for YAML.")
    try:  # Every value stays text, so that classes such as `no` and `007` keep their names.
        return yaml.load(source.text(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{file.name}: not valid YAML: {cause[:300]}. Correct it.") from None


def _texts(file: InputFile, key: str, values: Any, are_paths: bool = True) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise InputError(f"{file.name}: its {key} must be text, or a list of texts. Correct it.")
    if are_paths and any("\0" in each for each in values):
        raise InputError(f"{file.name}: its {key} has a zero byte. Correct it.")
    return [each.replace("\\", "/") for each in values] if are_paths else values


def _whole(file: InputFile, key: str, text: Any, most: int) -> int:
    if not (isinstance(text, str) and text.isdecimal() and len(text) < 9 and int(text) <= most):
        raise InputError(f"{file.name}: its {key} needs whole numbers up to {most:,}. Correct it.")
    return int(text)


def _names(file: InputFile, content: dict[str, Any]) -> dict[int, str]:
    count = _whole(file, "nc", content["nc"], limits.MAX_CLASSES) if "nc" in content else None
    listed = content.get("names", list(map(str, range(count or 0))))
    texts = list(listed.values()) if isinstance(listed, dict) else listed
    texts = _texts(file, "names", texts, are_paths=False)
    keys = listed if isinstance(listed, dict) else map(str, range(len(texts)))
    numbers = [_whole(file, "names", key, limits.MAX_CLASSES - 1) for key in keys]
    if not texts or count not in (None, len(texts)):
        raise InputError(f"{file.name}: it has {len(texts)} names, and nc is {count}. Correct it.")
    return dict(sorted(zip(numbers, texts, strict=True)))


def _keypoints(file: InputFile, shape: Any) -> tuple[int, int]:
    if shape is None:
        return 0, 0
    if not isinstance(shape, list) or shape[1:] not in (["2"], ["3"]):
        raise InputError(f"{file.name}: its kpt_shape must be [keypoints, 2 or 3]. Correct it.")
    return _whole(file, "kpt_shape", shape[0], _MOST_KEYPOINTS), int(shape[1])


def _fields(file: InputFile, content: dict[str, Any], names: dict[int, str]) -> dict[int, Any]:
    common, own = {}, content.get("kpt_names")
    if "flip_idx" in content:
        texts = _texts(file, "flip_idx", content["flip_idx"])
        common["flip_idx"] = [_whole(file, "flip_idx", text, _MOST_KEYPOINTS) for text in texts]
    fields: dict[int, Any] = dict.fromkeys(names if common else (), common)
    for number, name in names.items() if isinstance(own, dict) else ():
        if listed := own.get(str(number), own.get(name)):  # type: ignore[union-attr]
            fields[number] = {"keypoints": _texts(file, "kpt_names", listed, False)} | common
    return fields
