"""Feed training: epochs, transforms and collations. See docs/training.md."""

from workflow.training.collate.classification import ClassificationCollation
from workflow.training.collate.collation import Collation
from workflow.training.collate.dense import DenseCollation
from workflow.training.collate.pytorch import (
    DetectionCollation,
    TransformAndCollate,
    TvTensorCollation,
)
from workflow.training.collate.semantic import SemanticCollation
from workflow.training.collate.ssd import SsdCollation
from workflow.training.loader.batches import Timings
from workflow.training.loader.loader import Loader
from workflow.training.loader.pairing import loaders
from workflow.training.transforms.crops import Expand, FixedCrop, SampledCrop, Sampler
from workflow.training.transforms.photometric import Distort, Normalise
from workflow.training.transforms.recipes import Recipe, load_recipe
from workflow.training.transforms.resizes import LargeScaleJitter, Mirror, Resize, ShortestSide
from workflow.training.transforms.steps import Compose, transformable

__all__ = [
    "ClassificationCollation",
    "Collation",
    "Compose",
    "DenseCollation",
    "DetectionCollation",
    "Distort",
    "Expand",
    "FixedCrop",
    "LargeScaleJitter",
    "Loader",
    "Mirror",
    "Normalise",
    "Recipe",
    "Resize",
    "SampledCrop",
    "Sampler",
    "SemanticCollation",
    "ShortestSide",
    "SsdCollation",
    "Timings",
    "TransformAndCollate",
    "TvTensorCollation",
    "load_recipe",
    "loaders",
    "transformable",
]
