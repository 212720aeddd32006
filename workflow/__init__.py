"""COCO-style annotations to exact masks and Mask R-CNN targets, in Zarr."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workflow.errors import (
    ClusterError,
    ConfigError,
    DeviceError,
    ImageError,
    InputError,
    StoreError,
    WorkflowError,
)

if TYPE_CHECKING:
    from workflow import ops, training
    from workflow.config import Config
    from workflow.dataset import Dataset, Sample, concat, open
    from workflow.exporters.export import export
    from workflow.tasks.job import run
    from workflow.tasks.summary import Summary
    from workflow.tools.check import check
    from workflow.tools.preview import preview
    from workflow.tools.verify import verify
    from workflow.training import Loader

__version__ = "0.2.0"
__all__ = [
    "ClusterError",
    "Config",
    "ConfigError",
    "Dataset",
    "DeviceError",
    "ImageError",
    "InputError",
    "Loader",
    "Sample",
    "StoreError",
    "Summary",
    "WorkflowError",
    "check",
    "concat",
    "export",
    "open",
    "ops",
    "preview",
    "run",
    "training",
    "verify",
]

# Imported on first use, so that reading a store does not load Dask and `--help` loads nothing.
_HOMES = {
    "Config": "config",
    "Dataset": "dataset",
    "Sample": "dataset",
    "concat": "dataset",
    "open": "dataset",
    "Loader": "training",
    "Summary": "tasks.summary",
    "run": "tasks.job",
    "check": "tools.check",
    "export": "exporters.export",
    "preview": "tools.preview",
    "verify": "tools.verify",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "training"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
