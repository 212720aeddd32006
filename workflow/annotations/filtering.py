"""Leave out the annotations that settings exclude, before any outline is read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.findings import Findings
from workflow.annotations.labels import UNLISTED
from workflow.annotations.repeats import Repeats, find_overruled, refuse_ambiguous_images
from workflow.annotations.table import Annotations, AnnotationTable, ImageTable, Origin
from workflow.config import Objects
from workflow.formats.documents import Role
from workflow.problems import Kind


@dataclass(frozen=True)
class Selection:
    """What decides which annotations are kept. labels, roles: (C,), each category's.

    invalid_classes: what is wrong with an annotation of a category, by its row.
    has_folders: the user has said where the images are.
    """

    title: str
    settings: Objects
    labels: NDArray[np.int64]
    roles: NDArray[np.int8]
    invalid_classes: dict[int, str]
    has_folders: bool


def choose_annotations(
    table: AnnotationTable, origins: list[Origin], images: ImageTable, selection: Selection
) -> tuple[Annotations, Findings]:
    """Find which of a batch's annotations are read further, and merge those that are repeated."""
    annotations, settings = table.annotations, selection.settings
    findings = Findings(selection.title, settings, annotations, origins)
    role = np.append(selection.roles, np.int8(Role.THING))[annotations.category]
    is_replaced = np.array([origin.is_replaced for origin in origins], np.bool_)
    findings.leave_out(Kind.REPLACED, is_replaced[annotations.file])
    # What a format leaves out cannot be invalid. It counts as that only if the settings keep it.
    findings.may_be_invalid[list(table.left_out)] = False
    if len(origins) > 1:
        valid = findings.kept & findings.may_be_invalid
        valid &= (annotations.image >= 0) & (annotations.category >= 0)
        if not selection.has_folders and settings.conflict == "stop":
            refuse_ambiguous_images(annotations, valid & (role == Role.THING), origins, images)
        if settings.conflict == "last":
            is_overruled = find_overruled(annotations, valid, role)
            findings.note(Kind.OVERRULED, is_overruled & (role != Role.VOID))
            findings.kept &= ~is_overruled
        else:
            repeats = Repeats(table, valid & (role != Role.VOID), origins, images)
            if settings.conflict == "stop":
                repeats.refuse_conflicts(role)
            findings.leave_out(Kind.REPEATED, repeats.is_repeat)
            annotations = repeats.merged()
    findings.reject(table.invalid.items())
    findings.leave_out(Kind.STUFF_OTHER, role == Role.COVER)
    lowest = np.float32(settings.min_score or -np.inf)
    findings.leave_out(Kind.LOW_SCORE, annotations.columns["scores"] < lowest)
    is_unlisted = (np.append(selection.labels, 0) == UNLISTED)[annotations.category]
    is_unlisted &= role != Role.VOID
    if complaints := selection.invalid_classes:
        rows = np.flatnonzero(is_unlisted).tolist()
        findings.reject((row, complaints[annotations.category.item(row)]) for row in rows)
        is_unlisted[:] = False
    findings.leave_out(Kind.OTHER_CLASS, is_unlisted)
    if settings.crowd == "drop":
        findings.leave_out(
            Kind.CROWD_DROPPED, annotations.columns["is_crowd"] & (role == Role.THING)
        )
    findings.reject(table.invalid_boxes.items())
    for kinds, record in (table.left_out, findings.leave_out), (table.noted, findings.note):
        for kind in sorted(set(kinds.values())):
            rows = [row for row, own in kinds.items() if own == kind]
            record(kind, np.isin(np.arange(len(annotations)), rows))
    return annotations, findings
