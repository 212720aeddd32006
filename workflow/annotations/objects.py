"""Turn a batch's annotations into the objects that are stored, by the `objects.*` settings."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.findings import FIT_AS_CORNERS, OVERRUN, Findings
from workflow.annotations.layers import spans_to_paint
from workflow.annotations.pieces import read_segmentations
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.formats.documents import Role
from workflow.formats.keypoints import keypoint_extents
from workflow.formats.texts import Texts
from workflow.kernels.backend import Backend
from workflow.kernels.boxes.extents import has_area, paired_ious
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import kept_offsets, owners_of
from workflow.problems import Kind, on_images


@dataclass(frozen=True)
class Objects:
    """The M objects of N images, image by image, in file order.

    offsets: int64 (N + 1,), each image's objects. boxes: float32 (M, 4), x1 y1 x2 y2.
    image, heights, widths: int64 (M,), each object's image and that image's size.
    pixels: int64 (M,), the size of each mask. The other arrays are (M,) too.
    z_order, keypoints, attributes, columns: as in `Annotations`.
    painted: what each puts in the merged masks, which is its `spans` but for rare objects.
    """

    offsets: NDArray[np.int64]
    image: NDArray[np.int64]
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]
    annotation_ids: Texts
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    roles: NDArray[np.int8]
    has_mask: NDArray[np.bool_]
    pixels: NDArray[np.int64]
    spans: Spans
    painted: Spans
    polygons: Polygons
    z_order: NDArray[np.float32]
    keypoints: Texts
    attributes: Texts
    columns: dict[str, NDArray]

    @property
    def is_crowd(self) -> NDArray[np.bool_]:
        return self.columns["is_crowd"]

    def select(self, kept: NDArray[np.bool_]) -> Self:
        """Only the objects that `kept` (M,) marks."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        rows = np.flatnonzero(kept)
        return type(self)(
            offsets=kept_offsets(self.offsets, kept),
            spans=arrays.pop("spans").select(kept),
            painted=arrays.pop("painted").select(kept),
            polygons=arrays.pop("polygons").select(kept),
            columns={name: column[kept] for name, column in arrays.pop("columns").items()},
            **{name: array[rows] for name, array in arrays.items()},
        )

    def without_voids(self) -> Self:
        """Without the void regions, which are painted but are not objects."""
        is_object = self.roles != Role.VOID
        return self if is_object.all() else self.select(is_object)


def build_objects(
    title: str, batch: Batch, config: Config, backend: Backend
) -> tuple[Objects, Findings]:
    settings, rasteriser = config.objects, config.masks.rasteriser
    image = owners_of(batch.object_offsets)
    heights, widths = batch.images.heights[image], batch.images.widths[image]
    annotations = batch.annotations
    findings = Findings(title, settings, annotations, batch.origins)
    findings.is_object, findings.earlier = batch.roles != Role.VOID, batch.tally
    is_thing = batch.roles == Role.THING

    # Boxes are column-major here. NumPy is slow along rows of two or four.
    stated = np.asfortranarray(annotations.boxes)
    has_box = ~np.isnan(stated[:, 0])
    boxes = np.hstack([stated[:, :2], stated[:, :2] + stated[:, 2:]])
    segmentations = read_segmentations(batch, heights, widths, findings, rasteriser)
    has_outline = segmentations.present
    is_rotated = annotations.is_box & has_outline
    maskless = ~has_outline | is_rotated
    is_placed = has_outline | has_box
    if not is_placed.all():
        rows = np.flatnonzero(~is_placed)
        boxes[rows] = keypoint_extents(annotations.keypoints[rows])
    findings.leave_out(Kind.NOTHING, ~has_outline & np.isnan(boxes[:, 0]))
    if settings.missing_mask == "drop":
        findings.leave_out(Kind.MASKLESS_DROPPED, maskless)
    elif settings.missing_mask == "box":
        segmentations.add_rectangles(~has_outline & findings.kept, boxes)
    has_mask = segmentations.present if settings.missing_mask == "box" else ~maskless

    spans, vertex_extents = segmentations.rasterise(heights, widths, findings, backend, rasteriser)
    np.copyto(spans.stop, spans.start, where=~has_mask)  # A rotated box's corners are no mask.
    pixels, tight = spans.measure()
    vertex_extents, tight = np.asfortranarray(vertex_extents), np.asfortranarray(tight)
    is_polygon = ~np.isnan(vertex_extents[:, 0])
    extents = np.where(is_polygon[:, None], vertex_extents, tight)
    from_mask = has_mask & (settings.boxes == "mask")
    from_file = has_box & ~from_mask & ~is_rotated
    extents[~is_placed] = boxes[~is_placed]
    boxes = np.where(from_file[:, None], boxes, np.where(from_mask[:, None], tight, extents))
    # The stated size is compared where there is one: x + width - x can round below it.
    sizes = np.where(from_file[:, None], stated[:, 2:], boxes[:, 2:] - boxes[:, :2])
    findings.leave_out(Kind.TOO_SMALL, sizes.min(axis=1) < settings.min_box_size)
    corners = boxes.astype(np.float32, order="C")
    is_crowd = annotations.columns["is_crowd"] & is_thing & (settings.crowd != "object")

    states_boxes = np.array([o.format.states_boxes for o in batch.origins], bool)[annotations.file]
    findings.note(Kind.NO_MASK, ~has_mask & batch.has_masks)
    findings.note(Kind.MASK_FROM_BOX, maskless & has_mask)
    findings.note(Kind.BOX_FROM_GEOMETRY, ~has_box & ~from_mask & ~is_rotated & states_boxes)
    findings.note(Kind.SHORT_POLYGON, np.isin(np.arange(len(image)), segmentations.short))
    findings.note(Kind.EMPTY_MASK, has_mask & (pixels == 0))
    disagrees = from_file & has_area(extents) & (paired_ious(boxes, extents) < 0.5)
    findings.note(Kind.BOX_DISAGREES, disagrees)
    _count_corner_boxes(findings, stated, from_file & (maskless | disagrees), heights, widths)
    _note_misplaced(findings, np.where(has_mask[:, None], extents, boxes), heights, widths, pixels)
    if config.targets.rois != "none":
        findings.note(Kind.CROWD, is_crowd)
        findings.note(Kind.FLAT_BOX, is_thing & ~is_crowd & ~has_area(corners))

    owners = image[findings.rows].tolist()
    findings.problems = on_images(findings.problems, (batch.images.ids[row] for row in owners))
    areas = annotations.columns["areas"]
    areas = np.where(np.isfinite(areas), areas, pixels.astype(np.float32))
    painted = spans
    if config.masks.z_order and segmentations.layers:
        painted = spans_to_paint(
            spans, segmentations.layers, annotations.z_order, findings.kept, batch.object_offsets,
            np.stack([heights, widths], axis=1),
        )  # fmt: skip
    objects = Objects(
        offsets=batch.object_offsets,
        image=image,
        heights=heights,
        widths=widths,
        annotation_ids=annotations.ids,
        boxes=corners,
        labels=batch.labels,
        roles=batch.roles,
        has_mask=has_mask,
        pixels=pixels,
        spans=spans,
        painted=painted,
        polygons=segmentations.polygons,
        z_order=annotations.z_order,
        keypoints=annotations.keypoints,
        attributes=annotations.attributes,
        columns=annotations.columns | {"is_crowd": is_crowd, "areas": areas},
    )
    return objects if findings.kept.all() else objects.select(findings.kept), findings


def _count_corner_boxes(
    findings: Findings, stated: NDArray, among: NDArray, heights: NDArray, widths: NDArray
) -> None:
    """Count the signs that boxes `among` (M,) are corners. stated: (M, 4), x, y, width, height."""
    if among.any():
        x, y, width, height = stated.T
        fits = (
            among & (x <= width) & (width <= widths + 1) & (y <= height) & (height <= heights + 1)
        )
        findings.count(FIT_AS_CORNERS, fits)
        findings.count(OVERRUN, fits & ((x + width > widths + 1) | (y + height > heights + 1)))


def _note_misplaced(
    findings: Findings, extents: NDArray, heights: NDArray, widths: NDArray, pixels: NDArray
) -> None:
    left, top, right, bottom = extents.T
    is_somewhere = extents.any(axis=1)  # An empty RLE has no extent.
    within_unit = (left >= 0) & (top >= 0) & (right <= 1) & (bottom <= 1)
    findings.note(Kind.NORMALISED, is_somewhere & within_unit & (heights * widths > 1))
    outside = (left >= widths) | (top >= heights) | (right <= 0) | (bottom <= 0)
    findings.note(Kind.OUTSIDE, is_somewhere & outside & (pixels == 0))
