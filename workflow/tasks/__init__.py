"""The Dask graph: plan, one task for each partition, finalise."""

from workflow.tasks.job import run
from workflow.tasks.summary import Summary

__all__ = ["Summary", "run"]
