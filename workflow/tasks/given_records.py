"""Turn the annotations that a program gives as Python values into files for a job."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from workflow.errors import InputError
from workflow.formats.coco.from_python import Records, write_document, write_records
from workflow.io.files import InputFile
from workflow.io.locations import Location
from workflow.tasks.cluster.local_clusters import private_folder

Given = Location | Mapping[str, Any] | Records | Sequence[Location | Mapping[str, Any]]


@dataclass(frozen=True)
class GivenInput:
    """each: a location, or a temporary COCO file. images: where records say that theirs are."""

    each: list[str | InputFile]
    images: str | None = None


@contextmanager
def as_files(annotations: Given) -> Iterator[GivenInput]:
    """The files last as long as the context."""
    is_one = isinstance(annotations, str | os.PathLike | Mapping)
    rest: Iterator[Any] = iter([annotations] if is_one else _iterable(annotations))
    first = list(islice(rest, 1))
    with ExitStack() as held:

        def temporary(name: str) -> InputFile:
            path = held.enter_context(private_folder()) / "annotations.json"
            return replace(InputFile.at(str(path)), name=name)

        def argument(number: int, given: Any) -> str | InputFile:
            if isinstance(given, str | os.PathLike):
                return os.fspath(given)
            file = temporary("the dict" if is_one else f"dict {number}")
            if not isinstance(given, Mapping):
                raise InputError(f"annotations[{number}] is neither a path nor a COCO dict.")
            with open(file.path, "wb") as stream:
                write_document(file.name, given, stream)
            return file

        if first and not is_one and isinstance(first[0], Mapping) and "images" not in first[0]:
            with open((file := temporary("records")).path, "wb") as stream:
                images = write_records(file.name, chain(first, rest), stream)
            yield GivenInput([file], images)
        else:
            yield GivenInput([argument(*each) for each in enumerate(chain(first, rest))])


def _iterable(annotations: Any) -> Iterable[Any]:
    if not isinstance(annotations, Iterable):
        raise InputError(
            f"Annotations cannot be a {type(annotations).__name__}. Give paths, a COCO dict, or "
            "Detectron2's dataset dicts."
        )
    return annotations
