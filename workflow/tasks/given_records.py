"""Turn the annotations that a program gives as Python values into files for a job."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any

from workflow.errors import InputError
from workflow.formats.coco.from_python import Records, write_document, write_records
from workflow.io.files import InputFile
from workflow.io.local import new_file
from workflow.io.locations import Location, Locations
from workflow.tasks.cluster.local_clusters import private_folder

Given = Location | Mapping[str, Any] | Records | Sequence[Location | Mapping[str, Any]]


@contextmanager
def as_files(
    annotations: Given, images: Locations | None = None
) -> Iterator[tuple[list[Location | InputFile], Locations | None]]:
    """Yield each argument as a location or a temporary COCO file, and where the images are."""
    is_one = isinstance(annotations, str | os.PathLike | Mapping)
    rest: Iterator[Any] = iter([annotations] if is_one else _iterable(annotations))
    first = list(islice(rest, 1))
    with ExitStack() as held:

        @contextmanager
        def temporary(name: str) -> Iterator[IO[bytes]]:
            path = str(held.enter_context(private_folder()) / "annotations.json")
            arguments.append(replace(InputFile.at(path), name=name))
            with new_file(path) as file:
                yield file

        arguments: list[Location | InputFile] = []
        if first and not is_one and isinstance(first[0], Mapping) and "images" not in first[0]:
            with temporary("records") as file:
                folder = write_records("records", chain(first, rest), file)
            images, first = images or folder, []
        for number, given in enumerate(chain(first, rest)):
            if isinstance(given, Mapping):
                with temporary(name := "the dict" if is_one else f"dict {number}") as file:
                    write_document(name, given, file)
            elif isinstance(given, str | os.PathLike):
                arguments.append(given)
            else:
                raise InputError(f"annotations[{number}] is neither a path nor a COCO dict.")
        yield arguments, images


def _iterable(annotations: Any) -> Iterable[Any]:
    if not isinstance(annotations, Iterable):
        raise InputError(
            f"Annotations cannot be a {type(annotations).__name__}. Give paths, a COCO dict, or "
            "Detectron2's dataset dicts."
        )
    return annotations
