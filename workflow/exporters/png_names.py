"""Choose a safe, unique path in the output folder for each image's PNG."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from workflow.ids import Id
from workflow.io.image_folder import FILE_SUFFIX

RENAMED = "renamed.json"

_UNDER_RENAMED = re.compile(rf"^{re.escape(RENAMED)}(?=/)", re.IGNORECASE)
_ABSOLUTE = re.compile(r"/|[A-Za-z][\w+.-]*:/")
_FORBIDDEN = re.compile(r'[\x00-\x1f<>:"|?*]|[. ]$' if os.name == "nt" else r"[\x00-\x1f]")
_MAX_BYTES = 255
_SHORTENED_BYTES = 220


def png_names(file_names: Sequence[str], ids: Sequence[Id]) -> tuple[list[str], list[int]]:
    """Returns unique relative paths, and the positions of those that had to be renamed.

    If any was, the name RENAMED is left free for the file that lists them.
    """
    wanted = [_stem(name) or _stem(f"{id_}.png") for name, id_ in zip(file_names, ids, strict=True)]
    sanitised = list(map(_sanitised, wanted))
    stems = _made_unique(sanitised)
    if stems != wanted:
        stems = _made_unique([_UNDER_RENAMED.sub(r"\g<0>_", stem) for stem in sanitised])
    renamed = [position for position, stem in enumerate(stems) if stem != wanted[position]]
    return [f"{stem}.png" for stem in stems], renamed


def _made_unique(stems: list[str]) -> list[str]:
    """Add a suffix to every stem that collides, so that no trainer reads another image's mask.

    Paths that differ only in case or Unicode normalisation collide on many file systems.
    """
    keys = [_folded(f"{stem}.png") for stem in stems]
    uses = Counter(keys)
    for folder in {key.rpartition("/")[0] for key in keys}:
        while folder:
            uses[folder] += 2
            folder = folder.rpartition("/")[0]
    distinct = stems.copy()
    for position, key in enumerate(keys):
        if uses[key] > 1:
            stem = _sanitised(stems[position], _SHORTENED_BYTES)
            while uses[_folded(f"{stem}.png")] or stem == stems[position]:
                stem += f"~{position}"
            distinct[position] = stem
            uses[_folded(f"{stem}.png")] = 1
    return distinct


def _stem(file_name: str) -> str:
    """Drop the extension; and the folders too, if the path is absolute or has a `..`."""
    path = file_name.replace("\\", "/")
    if "/" in path or not path.strip("."):
        parts = [part for part in path.split("/") if part not in ("", ".")]
        parts = parts[-1:] if _ABSOLUTE.match(path) or ".." in parts else parts
        path = "/".join(part for part in parts if part != "..")
    return FILE_SUFFIX.sub("", path)


def _sanitised(stem: str, most: int = _MAX_BYTES - len(".png")) -> str:
    """Shorten each part of the path to `most` bytes, and replace forbidden characters."""
    if len(stem) <= most // 4 and "/" not in stem:
        return _FORBIDDEN.sub("_", stem)
    parts = (part.encode()[:most].decode(errors="ignore") for part in stem.split("/"))
    return "/".join(_FORBIDDEN.sub("_", part) for part in parts)


def _folded(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()
