"""Read a finished store, image by image."""

from workflow.dataset.dataset import Dataset, Tiles, concat
from workflow.dataset.opening import open
from workflow.dataset.samples.rois import Rois
from workflow.dataset.samples.sample import Sample

__all__ = ["Dataset", "Rois", "Sample", "Tiles", "concat", "open"]
