"""Import the parts of a trainer that an integration uses, and explain what is missing."""

import importlib
import importlib.metadata
from dataclasses import dataclass
from typing import Any

from workflow.errors import WorkflowError


class TrainerError(WorkflowError, ImportError):
    """A trainer is not installed, or its version lacks something that an integration uses."""


@dataclass(frozen=True)
class TrainerPackage:
    """A trainer's top-level module, the extra that installs it, and the version that was tried."""

    name: str
    extra: str
    tried: str

    def hook(self, path: str, *attributes: str) -> Any:
        """Import a class, function or module by its dotted path within the package.

        attributes: that it must have. Name each method that a subclass overrides: if the
            trainer dropped it, the override would never be called, and nothing would fail.
        """
        path = f"{self.name}.{path}"
        try:
            found = _resolve(path)
        except ImportError as error:
            raise TrainerError(
                f"{path} cannot be imported ({error}). "
                f'In the project\'s folder, run: pip install ".[{self.extra}]".'
            ) from error
        if found is None:
            raise self._gone(path)
        for attribute in attributes:
            if not hasattr(found, attribute):
                raise self._gone(f"{path}.{attribute}")
        return found

    def _gone(self, path: str) -> TrainerError:
        distribution = importlib.metadata.packages_distributions().get(self.name, [self.name])[0]
        return TrainerError(
            f"{distribution} {importlib.metadata.version(distribution)} has no {path}, which "
            f"mask-workflow uses. Version {self.tried} was tried: "
            f'pip install "{distribution}=={self.tried}".'
        )


def _resolve(path: str) -> Any:
    """The object at a dotted path, or None. A module that is there but fails to import raises."""
    owner, _, name = path.rpartition(".")
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not owner or not f"{path}.".startswith(f"{error.name}."):
            raise
    return getattr(_resolve(owner), name, None)
