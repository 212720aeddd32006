"""Leave out the annotations that settings exclude, before any outline is read."""

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.findings import Findings
from workflow.annotations.label_maps import LabelMap
from workflow.annotations.labels import UNLISTED
from workflow.annotations.reading import MergedInput
from workflow.config import Config
from workflow.formats.documents import Role
from workflow.problems import Kind, on_images


def choose_annotations(
    data: MergedInput, config: Config, labels: NDArray, roles: NDArray, label_map: LabelMap | None
) -> Findings:
    """Find which annotations go to the workers. labels, roles: each category's."""
    table, annotations = data.table, data.table.annotations
    findings = Findings(data.title, config.objects, annotations)
    findings.kept &= np.append(data.chosen, True)[annotations.image]
    for kind, where in data.left_out.items():
        findings.leave_out(kind, where)
    findings.reject(table.invalid.items())
    role = np.append(roles, np.int8(Role.THING))[annotations.category]
    findings.leave_out(Kind.STUFF_OTHER, role == Role.COVER)
    findings.leave_out(
        Kind.LOW_SCORE, annotations.scores < np.float32(config.objects.min_score or -np.inf)
    )
    unlisted = (np.append(labels, 0) == UNLISTED)[annotations.category] & (role != Role.VOID)
    if label_map and not label_map.is_a_selection:
        complaints = [f"its class {c.name!r} is not in {label_map.name}" for c in table.categories]
        rows = np.flatnonzero(unlisted).tolist()
        findings.reject((row, complaints[annotations.category[row]]) for row in rows)
    findings.leave_out(Kind.OTHER_CLASS, unlisted)
    if config.objects.crowd == "drop":
        findings.leave_out(
            Kind.CROWD_DROPPED, annotations.columns["is_crowd"] & (role == Role.THING)
        )
    findings.reject(table.invalid_boxes.items())
    ids, images = table.images.ids, annotations.image[findings.rows].tolist()
    findings.problems = on_images(findings.problems, (ids[i] if i >= 0 else None for i in images))
    return findings
