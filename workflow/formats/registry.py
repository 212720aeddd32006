"""Every input format, and finding the one that a file has."""

import re

from workflow.errors import ConfigError, InputError, suggest
from workflow.formats.coco.instances import Coco, CocoResults
from workflow.formats.cvat.cvat_xml import Cvat
from workflow.formats.label_studio.label_studio_json import LabelStudio
from workflow.formats.labelme.labelme_json import LabelMe
from workflow.formats.labelme.labelme_xml import LabelMeXml
from workflow.formats.mask_folders.mask_files import InstanceMasks, SemanticMasks
from workflow.formats.protocol import FolderFormat, Format
from workflow.formats.source import Source
from workflow.formats.voc.voc_xml import Voc
from workflow.formats.yolo.label_files import Yolo

_ANNOTATION_KEY = re.compile(rb'"(?:shapes|images?|image_id|annotations|completions|data)"\s*:')

# The first that recognises a file reads it. COCO takes any JSON, and VOC any XML.
FORMATS: list[Format] = [
    LabelMe(),
    LabelStudio(),
    Cvat(),
    LabelMeXml(),
    Coco(),
    CocoResults(),
    Voc(),
    Yolo(),
    SemanticMasks(),
    InstanceMasks(),
]


def formats_named(name: str) -> list[Format]:
    """Those that `--format` allows."""
    if not (formats := [each for each in FORMATS if name in ("auto", each.name)]):
        names = sorted({"auto", *(each.name for each in FORMATS)} - {""})
        raise ConfigError(
            f"The format cannot be {name!r}. Choose from: {', '.join(names)}.{suggest(name, names)}"
        )
    return formats


def format_of(source: Source) -> Format:
    formats = formats_named(source.context.format)
    if source.context.is_paired:
        return formats[0]
    for each in formats:
        if each.recognises(source):
            return each
    if not source.head:
        raise InputError(f"{source.name}: the file is empty. Export or download it again.")
    if source.context.format != "auto":
        is_json = source.head.startswith((b"{", b"["))
        if source.context.top and is_json and not _ANNOTATION_KEY.search(source.content()):
            raise InputError(
                f"{source.name}: this JSON holds no annotations. Move it out of "
                f"{source.top.name}, or give a glob that matches only the annotation files."
            )
        name = source.file.base_name.lower()
        return next((each for each in formats if name.endswith(each.suffixes)), formats[0])
    raise InputError(
        f"{source.name}: this is not an annotation file in a known format. Give one of these: "
        f"{'; '.join(each.title for each in FORMATS)}."
    )


def suffixes(name: str = "auto") -> tuple[str, ...]:
    """Of the files that a folder is searched for."""
    return tuple(dict.fromkeys(suffix for each in formats_named(name) for suffix in each.suffixes))


def folder_formats(name: str = "auto") -> list[FolderFormat]:
    return [each for each in formats_named(name) if isinstance(each, FolderFormat)]
