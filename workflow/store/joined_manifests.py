"""Describe several stores as one, with their classes matched by name."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from msgspec.structs import replace

from workflow.errors import InputError
from workflow.fields import decode_fields, encode_fields
from workflow.ids import canonical
from workflow.store.layout import INSTANCE, SEMANTIC, mask_dtype
from workflow.store.manifest import Class, Manifest

# These say what a sample's arrays mean, or how its targets are computed after a transform.
_SHARED_SETTINGS = (
    "masks.unlabelled", "targets.mask_size", "targets.sample_ratio", "targets.aligned",
    "targets.dtype", "targets.box_means", "targets.box_stds", "targets.iou_low", "targets.iou_high",
)  # fmt: skip
_SHARED_ARRAYS = {
    SEMANTIC: ("masks", 'objects.missing_mask = "box"'),
    INSTANCE: ("instance masks", "the same masks.instance"),
    "rois/boxes": ("RoIs", "the same targets.rois"),
}


def join_manifests(stores: Sequence[tuple[str, Manifest]]) -> tuple[Manifest, list[dict[int, int]]]:
    """The first store's manifest with the classes and arrays of all. stores: each with its name.

    Also returns, for each store, the new value of each label that changes. The first's all stay.
    """
    (first_name, joined), *others = stores
    changes: list[dict[int, int]] = [{}]
    for name, manifest in others:
        _require_alike(first_name, joined, name, manifest)
        classes, labels = _join_classes(joined, manifest, name)
        changes.append({old: new for old, new in labels.items() if old != new})
        joined = replace(joined, classes=classes)
        arrays = manifest.layout.arrays | joined.layout.arrays
        for path, spec in manifest.layout.arrays.items():
            if path == SEMANTIC:
                dtype = mask_dtype(joined.num_classes - 1)
                fill = spec.fill and int(np.iinfo(dtype).max)
                arrays[path] = replace(arrays[path], dtype=dtype.name, fill=fill)
            elif path == INSTANCE:
                dtype = np.promote_types(spec.dtype, arrays[path].dtype)
                arrays[path] = replace(arrays[path], dtype=dtype.name)
            elif spec.shape[2:] > arrays[path].shape[2:]:  # It has more keypoints.
                arrays[path] = spec
        joined = replace(joined, layout=replace(joined.layout, arrays=arrays))
    return joined, changes


def _require_alike(first_name: str, first: Manifest, name: str, other: Manifest) -> None:
    refusal = f"{first_name} and {name} cannot be concatenated"
    for path, (what, remedy) in _SHARED_ARRAYS.items():
        if (path in first.layout.arrays) != (path in other.layout.arrays):
            raise InputError(f"{refusal}: only one has {what}. Rebuild the other with {remedy}.")
    for key in _SHARED_SETTINGS:
        ours, theirs = first.job.settings[key], other.job.settings[key]
        if ours != theirs:
            raise InputError(
                f"{refusal}: {key} is {ours!r} in one and {theirs!r} in the other. Rebuild one "
                "with the other's setting."
            )


def _join_classes(
    joined: Manifest, other: Manifest, name: str
) -> tuple[list[Class], dict[int, int]]:
    """Returns the classes of both, and the label there of each of `other`'s labels."""
    classes, ours, theirs = list(joined.classes), _labels_by_name(joined), _labels_by_name(other)
    places = {entry.label: place for place, entry in reversed(list(enumerate(classes)))}
    taken = {canonical(entry.category_id) for entry in classes}
    every_id = taken | {canonical(entry.category_id) for entry in other.classes}
    unused_ids = count(max((id_ for id_ in every_id if isinstance(id_, int)), default=0) + 1)
    unused_labels, labels = count(joined.num_classes), dict[int, int]()
    for entry in sorted(other.classes, key=lambda entry: entry.label):
        if entry.label in labels:
            continue
        known, own = ours.get(entry.name), theirs[entry.name]
        if known is None:
            labels[entry.label] = label = next(unused_labels)
            id_ = next(unused_ids) if canonical(entry.category_id) in taken else entry.category_id
            classes.append(replace(entry, label=label, category_id=id_))
            continue
        if known != own and len(known) + len(own) > 2:
            raise _conflict(name, entry, "could be any of several classes of that name")
        labels[entry.label] = label = entry.label if known == own else min(known)
        classes[places[label]] = _one_class(classes[places[label]], entry, name)
    return classes, labels


def _labels_by_name(manifest: Manifest) -> dict[str, set[int]]:
    labels: dict[str, set[int]] = {}
    for entry in manifest.classes:
        labels.setdefault(entry.name, set()).add(entry.label)
    return labels


def _one_class(ours: Class, theirs: Class, name: str) -> Class:
    """Our class, with any fields that only theirs has."""
    if ours.is_stuff != theirs.is_stuff:
        raise _conflict(name, theirs, "is stuff in one store and a thing in another")
    if theirs.fields in ("", ours.fields):
        return ours
    own, added = decode_fields(ours.fields), decode_fields(theirs.fields)
    fields: dict[str, Any] = added | own
    for key in ("keypoints", "flip_idx"):
        if added.get(key):
            if own.get(key) and own[key] != added[key]:
                raise _conflict(name, theirs, "has other keypoints than in an earlier store")
            fields[key] = added[key]
    return replace(ours, fields=encode_fields(fields).decode())


def _conflict(name: str, entry: Class, cause: str) -> InputError:
    return InputError(
        f"{name} cannot be concatenated: its class {entry.name!r} {cause}. Give the classes "
        "different names, in the input or with masks.rename, and rebuild the store."
    )
