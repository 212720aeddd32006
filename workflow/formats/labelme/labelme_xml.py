"""The XML of LabelMe's web tool, one file for each image."""

import hashlib
import posixpath
import re
from typing import Any

from workflow.errors import InputError
from workflow.formats.documents import Attachment, Document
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
        root, document = parse(source), Document(is_fully_annotated=True)
        if root.tag != "annotation" or root.find("object/bndbox") is not None:
            raise InputError(
                f"{source.name}: this is not LabelMe's XML, an <annotation> whose objects are "
                "polygons or masks. Name its format with --format."
            )
        image, folder = add_xml_image(source, document, root), _text(root, "folder")
        for each in root.iterchildren("object"):
            name, columns = _text(each, "name"), {"id": _text(each, "id") or None}
            try:
                if FLAGS[_text(each, "deleted")] == 1:
                    columns |= {"left_out": Kind.DELETED}
                else:
                    columns |= _geometry(source, document, each, folder) | _attributes(each)
                if not name and "left_out" not in columns:
                    raise Invalid("it has no name")
            except Invalid as error:
                columns |= {"invalid": str(error)}
            document.add_annotation(image, name or None, **columns)
        rows = document.annotations
        are_left_out = rows.get("left_out", [None] * rows.count)
        names = {name for name, out in zip(rows.get("category_id", ()), are_left_out, strict=True) if not out}
        document.name_categories()
        document.categories = [each for each in document.categories if each.name in names]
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
    name, folder = (posixpath.basename(plain_path(name)), plain_path(folder).strip("/"))
    within = [] if ".." in folder.split("/") else [f"Masks/{folder}"] * bool(folder)
    places = [("", 1), *((path, up) for up in (2, 3 + folder.count("/"), 1) for path in [*within, "Masks"])]
    for path, up in places:
        if (file := source.file.beside(path, name, up=up)).exists():
            content = file.read().tobytes()
            document.attachments.append(Attachment(file, hashlib.sha256(content).hexdigest(), ()))
            return content
        document.missing.append(file)
    raise Invalid(f"its mask {name!r} is neither beside the file nor in a folder Masks")
