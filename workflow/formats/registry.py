"""Every input format, and finding the one that a file has."""

from workflow.errors import InputError
from workflow.formats.coco.instances import Coco, CocoResults
from workflow.formats.protocol import Format
from workflow.formats.source import Source
from workflow.formats.voc import Voc

# The first that recognises a file reads it. COCO takes any JSON, and VOC any XML.
FORMATS: list[Format] = [
    Coco(),
    CocoResults(),
    Voc(),
]


def format_of(source: Source) -> Format:
    for each in FORMATS:
        if each.recognises(source):
            return each
    if not source.head:
        raise InputError(f"{source.name}: the file is empty. Export or download it again.")
    raise InputError(
        f"{source.name}: this is not an annotation file in a known format. Give one of these: "
        f"{'; '.join(each.title for each in FORMATS)}."
    )


def suffixes() -> tuple[str, ...]:
    """Of the files that a folder is searched for."""
    return tuple(dict.fromkeys(suffix for each in FORMATS for suffix in each.suffixes))
