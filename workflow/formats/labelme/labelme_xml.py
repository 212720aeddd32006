"""The XML of LabelMe's web tool, one file for each image."""

import posixpath
import re
from typing import Any

from workflow.errors import InputError
from workflow.formats.documents import Attachment, Category, Document
from workflow.formats.heads import root_tag
from workflow.formats.labelme.labelme_images import add_xml_image
from workflow.formats.shapes.drawings import DrawnFormat, piece_of
from workflow.formats.shapes.geometry import Png, Polygon, as_box, extent_of
from workflow.formats.source import Source
from workflow.formats.values import FLAGS, Invalid, read_number
from workflow.formats.xml_trees import Element, parse
from workflow.io.image_folder import plain_path
from workflow.problems import Kind

_OWN_TAG = re.compile(rb"<(?:imagesize|deleted|segm|pt)>")
_ATTRIBUTES = ("attributes", "parts/hasparts", "parts/ispartof")


class LabelMeXml(DrawnFormat):
    name = "labelme"
    title = "LabelMe XML"
    suffixes = (".xml",)
    is_named_by_image = True

    def recognises(self, source: Source) -> bool:
        head = source.head
        is_annotation = root_tag(head) == b"annotation"
        return is_annotation and b"<bndbox" not in head and bool(_OWN_TAG.search(head))

    def cut(self, source: Source) -> Document:
        root, document = parse(source), Document()
        if root.tag != "annotation" or root.find("object/bndbox") is not None:
            raise InputError(
                f"{source.name}: this is not LabelMe's XML, an <annotation> whose objects are "
                "polygons or masks. Name its format with --format."
            )
        image, folder = add_xml_image(source, document, root), _text(root, "folder")
        names = {}
        for each in root.iterchildren("object"):
            name, columns = _text(each, "name") or None, dict[str, Any]()
            try:
                if FLAGS[_text(each, "deleted")] == 1:
                    columns["left_out"] = Kind.DELETED
                else:
                    columns = _geometry(source, document, each, folder) | _attributes(each)
                if "left_out" not in columns:
                    if name is None:
                        raise Invalid("it has no name")
                    names[name] = Category(None, name)
            except Invalid as error:
                columns["invalid"] = str(error)
            document.add_annotation(image, name, id=_text(each, "id") or None, **columns)
        document.categories = list(names.values())
        return document


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _geometry(source: Source, document: Document, element: Element, folder: str) -> dict[str, Any]:
    """The arguments of `add_annotation` that say where an <object> is."""
    if (polygon := element.find("polygon")) is None:
        if name := _text(element, "segm/mask"):
            return {"piece": piece_of(Png(_read_mask(source, document, folder, name)))}
        return {}
    numbers = _read_points(polygon)
    if _text(element, "type") == "bounding_box" and numbers:
        return {"box": as_box(extent_of(numbers))}
    if len(numbers) < 6:
        return {"left_out": Kind.NO_AREA}
    return {"piece": piece_of(Polygon.of(numbers))}


def _read_points(polygon: Element) -> list[float]:
    numbers = list(polygon.iter("x", "y"))
    if [each.tag for each in numbers] == ["x", "y"] * (len(numbers) // 2):
        return [read_number(each.text or "", "polygon") for each in numbers]
    points = polygon.iterchildren("pt")
    return [read_number(point.findtext(axis, ""), "polygon") for point in points for axis in "xy"]


def _attributes(element: Element) -> dict[str, Any]:
    texts = {posixpath.basename(path): _text(element, path) for path in _ATTRIBUTES}
    attributes: dict[str, Any] = {name: text for name, text in texts.items() if text}
    if occluded := _text(element, "occluded"):
        attributes["occluded"] = FLAGS[occluded] == 1
    return {"attributes": attributes}


def _read_mask(source: Source, document: Document, folder: str, name: str) -> bytes:
    """Look beside the XML, and in `Masks`, as the web tool and the tools that export for it do."""
    name = posixpath.basename(plain_path(name))
    below = [part for part in plain_path(folder).split("/") if part.strip(".")]
    places = [("", 1), ("/".join(["Masks", *below]), 2 + len(below)), ("Masks", 2), ("Masks", 1)]
    for path, up in dict.fromkeys(places):
        if (file := source.file.beside(path, name, up=up)).exists():
            content = file.read().tobytes()
            document.attachments.append(Attachment.of(file, content))
            return content
        document.missing.append(file)
    raise Invalid(f"its mask {name!r} is neither beside the file nor in a folder Masks")
