"""Failures that a user can act on. Each message gives the place, the cause and the remedy."""

import difflib
from collections.abc import Iterable


class WorkflowError(Exception):
    """Base of every error that the command line reports without a traceback."""


class ConfigError(WorkflowError, ValueError):
    """A setting is unknown or has a value that cannot be used."""


class InputError(WorkflowError, ValueError):
    """Annotations or images cannot be used as they are."""


class ImageError(InputError):
    """One image's file is missing, cannot be decoded, or has the wrong size."""


class StoreError(WorkflowError):
    """A store is missing, unfinished, damaged or in the way."""


class ClusterError(WorkflowError):
    """The Dask cluster cannot do the job."""


class DeviceError(WorkflowError):
    """A GPU is missing, has failed, or does not give the CPU's results."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; empty if none is."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
