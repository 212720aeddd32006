"""A task and its annotations, from the full export, an old one, or JSON-MIN."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from workflow.errors import InputError
from workflow.formats.label_studio.regions import kind_of
from workflow.formats.source import Source, encoding_error

Key = int | float | str | None

_OF_THE_ANNOTATION = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}


class Result(msgspec.Struct, gc=False):
    id: Key = None
    value: Any = None
    from_name: Key = None
    to_name: str | None = None
    item_index: int | None = None
    original_height: Key = None
    original_width: Key = None
    score: Any = None
    meta: Any = None


class Annotation(msgspec.Struct, gc=False):
    result: list[Result] | None = None
    was_cancelled: Any = False
    skipped: Any = False
    ground_truth: Any = False
    created_at: Key = None
    updated_at: Key = None


class Task(msgspec.Struct, gc=False):
    """A prediction may be only its id."""

    data: dict[str, Any] | None = None
    id: Key = None
    annotations: list[Annotation] | None = None
    completions: list[Annotation] | None = None
    predictions: list[Annotation | int] | None = None
    meta: Any = None


_decode_task = msgspec.json.Decoder(Task).decode
_decode_record = msgspec.json.Decoder(dict[str, Any]).decode


def read_tasks(source: Source) -> Iterator[Task]:
    """Decode one task at a time."""
    place, flat = "", dict[Any, Task]()
    try:
        is_list = source.head.startswith(b"[")
        entries = source.decode(list[msgspec.Raw]) if is_list else [source.decode(msgspec.Raw)]
        for number, entry in enumerate(entries):
            place, task = f" in entry {number}", None
            try:
                task = _decode_task(entry)
            except msgspec.ValidationError:
                if "annotation_id" not in _decode_record(entry):
                    raise
            if task is not None and task.data is not None:
                yield task
            else:
                _add_record(flat, _decode_record(entry), number)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{source.name}: this is not Label Studio's list of tasks: {error}{place}. Export it "
            "as JSON, or name its format with --format."
        ) from None
    except UnicodeDecodeError as error:
        raise encoding_error(source.name, error) from None
    yield from flat.values()


def choose_annotation(annotations: list[Annotation]) -> Annotation | None:
    """The latest of the ground truths, or else of all. None if all were cancelled."""
    done = [each for each in annotations if not is_cancelled(each)]
    if len(done) < 2:
        return done[0] if done else None

    def rank(each: Annotation) -> tuple:
        created = _seconds(each.created_at)
        return bool(each.ground_truth), _seconds(each.updated_at) or created, created

    return max(reversed(done), key=rank)


def is_cancelled(annotation: Annotation) -> bool:
    return bool(annotation.was_cancelled or annotation.skipped)


def _seconds(time: Key) -> float:
    """Old exports have a number."""
    with suppress(ValueError, OverflowError):
        if isinstance(time, str):
            moment = datetime.fromisoformat(time)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return float(time or 0)
    return 0


def _add_record(tasks: dict[Any, Task], record: dict[str, Any], number: int) -> None:
    """Add JSON-MIN's record of one annotation to its task.

    Its results have no ids, so those with the same geometry are taken as one region.
    """
    results, data, regions = [], {}, dict[bytes, int]()
    for name, values in record.items():
        listed = values if isinstance(values, list) else ()
        if any(isinstance(each, dict) and kind_of(each) for each in listed):
            for value in msgspec.convert(values, list[dict]):
                sizes = {key: value.pop(key, None) for key in ("original_height", "original_width")}
                keys = (kind_of(value), "x", "y", "width", "radiusY", "rotation")
                geometry = msgspec.json.encode([value.get(key) for key in keys])
                region = regions.setdefault(geometry, len(regions))
                results.append({"id": region, "value": value, "from_name": name, **sizes})
        elif name not in _OF_THE_ANNOTATION:
            data[name] = values
    id = msgspec.convert(record.get("id"), Key)
    task = tasks.setdefault((number,) if id is None else id, Task(data, id))
    if results or record.get("annotation_id") is not None:
        times = {key: record.get(key) for key in ("created_at", "updated_at")}
        annotation = msgspec.convert({"result": results, **times}, Annotation)
        task.annotations = [*(task.annotations or ()), annotation]
