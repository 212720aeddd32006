"""Pascal VOC's XML, one file for each image."""

import posixpath
from typing import Any

from workflow.errors import InputError
from workflow.formats.coco.instances import Coco
from workflow.formats.documents import VOID, Document
from workflow.formats.protocol import Format
from workflow.formats.source import Source
from workflow.formats.texts import Texts
from workflow.formats.voc.voc_masks import CLASSES, add_masks
from workflow.formats.voc.voc_objects import other_fields, read_objects, text_of
from workflow.formats.xml_trees import parse
from workflow.io.image_folder import FILE_SUFFIX
from workflow.kernels.masks.polygons import Polygons

_COCO = Coco()


class Voc(Format):
    """An image's id is its file's name without the suffix, as in VOC's ImageSets.

    A piece is a segmentation as COCO has it.
    """

    name = "voc"
    title = "Pascal VOC XML"
    suffixes = (".xml",)
    states_boxes = True
    is_named_by_image = True

    def recognises(self, source: Source) -> bool:
        return source.head.startswith(b"<")

    def cut(self, source: Source) -> Document:
        root, document = parse(source), Document()
        if root.tag != "annotation":
            raise InputError(
                f"{source.name}: this is XML of <{root.tag}>, not of Pascal VOC's <annotation>. "
                "Export the annotations as VOC or COCO, or name their format with --format."
            )
        parts = {child.tag: child for child in root.iterchildren(reversed=True)}
        stem = posixpath.splitext(source.file.base_name)[0]
        name = text_of(parts.get("filename")) or f"{stem}.jpg"
        name += "" if FILE_SUFFIX.search(name) else ".jpg"
        sides = {side.tag: text_of(side) for side in parts.get("size", ())}
        size = sides.get("height"), sides.get("width")
        metadata = other_fields(root, {"filename", "size", "object"})
        document.add_image(stem, name, *size, metadata=metadata)
        objects = read_objects(root)
        void = add_masks(document, source, size, objects)
        for each in objects:
            document.add_annotation(stem, each.name, each.box, each.piece, **each.columns)
        document.name_categories(CLASSES)
        if void:
            document.categories.append(VOID)
            document.add_annotation(stem, VOID.name, None, void.piece, **void.columns)
        return document

    def read(self, piece: bytes, height: int, width: int) -> Any:
        return _COCO.read(piece, height, width)

    def read_polygons(self, pieces: Texts) -> Polygons:
        return _COCO.read_polygons(pieces)
