"""Pascal VOC's XML, one file for each image."""

import posixpath
from array import array

from workflow.errors import InputError
from workflow.formats.documents import VOID, Attachment, Document
from workflow.formats.protocol import Format
from workflow.formats.source import Source
from workflow.formats.xml_trees import Element, parse
from workflow.io.files import ReadError

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_VOID_INDEX = 255
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Voc(Format):
    """An image's id is its file's name without the suffix, as in VOC's ImageSets."""

    name = "voc"
    title = "Pascal VOC XML"
    suffixes = (".xml",)
    states_boxes = True
    is_named_by_image = True

    def recognises(self, source: Source) -> bool:
        return source.head.startswith(b"<")

    def cut(self, source: Source) -> Document:
        root, document = _parse(source), Document()
        stem = posixpath.splitext(source.file.base_name)[0]
        name = _text(root, "filename") or stem
        name += "" if "." in name else ".jpg"
        document.add_image(stem, name, _text(root, "size/height"), _text(root, "size/width"))
        objects = root.findall("object")
        png = source.file.beside("SegmentationObject", f"{stem}.png", up=2)
        try:
            attachment = 0 if png.exists() else None
        except ReadError as error:
            raise ReadError(
                f"{error} So it is not known whether {source.name} has masks. If the server "
                "answers this for any missing file, download the data set first."
            ) from None
        for segment, each in enumerate(objects, 1):
            document.add_annotation(
                stem, _text(each, "name"), _box(each.find("bndbox")),
                is_difficult=_text(each, "difficult"), attachment=attachment, segment=segment,
            )  # fmt: skip
        document.name_categories(CLASSES)
        if attachment is None:
            document.missing.append(png)
        else:
            if len(objects) >= _VOID_INDEX:
                raise InputError(
                    f"{png.name}: it cannot tell {len(objects)} objects apart. Remove it."
                )
            segments = array("q", [*range(1, len(objects) + 1), _VOID_INDEX])
            document.attachments.append(Attachment.png(png, segments, is_indexed=True))
            document.categories.append(VOID)
            document.add_annotation(stem, VOID.name, attachment=attachment, segment=_VOID_INDEX)
        return document


def _parse(source: Source) -> Element:
    root = parse(source)
    if root.tag != "annotation":
        raise InputError(
            f"{source.name}: this is XML of <{root.tag}>, not of Pascal VOC's <annotation>. Export "
            "the annotations as VOC or COCO."
        )
    return root


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _box(element: Element | None) -> list | None:
    """Convert a <bndbox> to x, y, width, height. VOC counts pixels from 1 and includes the last.

    If a corner is no number, the texts are returned, so that the message can quote it.
    """
    if element is None:
        return None
    texts = [element.findtext(corner) or f"no {corner}" for corner in _CORNERS]
    try:
        left, top, right, bottom = map(float, texts)
    except ValueError:
        return texts
    return [left - 1, top - 1, right - left + 1, bottom - top + 1]
