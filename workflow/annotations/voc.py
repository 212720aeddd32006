"""Pascal VOC's XML, one file for each image."""

import posixpath
from array import array
from xml.etree import ElementTree

import msgspec

from workflow.annotations.documents import Annotation, Document, Image
from workflow.annotations.source import Source
from workflow.annotations.table import VOID, Attachment, Category
from workflow.errors import InputError

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_VOID_INDEX = 255
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(source: Source) -> Document:
    """The image's id is the file's name without its suffix, as in VOC's ImageSets."""
    root = _parse(source)
    stem = posixpath.splitext(source.file.base_name)[0]
    name = _text(root, "filename") or stem
    name += "" if "." in name else ".jpg"
    image = Image(stem, name, _text(root, "size/height"), _text(root, "size/width"))
    entries = [
        Annotation(
            image_id=stem,
            category_id=_text(element, "name"),
            bbox=msgspec.Raw(msgspec.json.encode(_box(element.find("bndbox")))),
            difficult=_text(element, "difficult"),
        )
        for element in root.iterfind("object")
    ]
    names = dict.fromkeys(str(entry.category_id) for entry in entries if entry.category_id)
    document = Document(source, [image], entries, [Category(None, name) for name in names])
    png = source.file.beside("SegmentationObject", f"{stem}.png", up=2)
    if png.exists():
        if len(entries) >= _VOID_INDEX:
            raise InputError(f"{png.name}: it cannot tell {len(entries)} objects apart. Remove it.")
        segments = array("q", [*range(1, len(entries) + 1), _VOID_INDEX])
        document.attachments.append(Attachment.of(png, "voc", segments))
        document.categories.append(VOID)
        entries.append(Annotation(image_id=stem, category_id=VOID.name))
        for position, segment in enumerate(segments):
            document.links.extend((position, 0, segment))
    return document


def _parse(source: Source) -> ElementTree.Element:
    try:
        # The parser bounds what entities expand to, and loads none from elsewhere.
        root = ElementTree.fromstring(source.markup().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{source.name}: not valid XML: {error}. Correct it, or save it as UTF-8."
        ) from None
    if root.tag != "annotation":
        raise InputError(
            f"{source.name}: this is XML of <{root.tag}>, not of Pascal VOC's <annotation>. Export "
            "the annotations as VOC or COCO."
        )
    return root


def _text(element: ElementTree.Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _box(element: ElementTree.Element | None) -> list | None:
    """VOC counts pixels from 1, and includes the last. What is not a number is left to be named."""
    if element is None:
        return None
    texts = [element.findtext(corner) or f"no {corner}" for corner in _CORNERS]
    try:
        left, top, right, bottom = map(float, texts)
    except ValueError:
        return texts
    return [left - 1, top - 1, right - left + 1, bottom - top + 1]
