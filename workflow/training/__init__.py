"""Feed training: epochs, transforms and collations. See docs/training.md."""

from workflow.training.batches import Timings
from workflow.training.classification import ClassificationCollation
from workflow.training.collation import Collation
from workflow.training.colours import Distort, Normalise
from workflow.training.crops import Expand, FixedCrop, SampledCrop, Sampler
from workflow.training.dense import DenseCollation
from workflow.training.loader import Loader
from workflow.training.pairing import loaders
from workflow.training.pytorch import DetectionCollation, TransformAndCollate, TvTensorCollation
from workflow.training.recipes import Recipe, load_recipe
from workflow.training.resizes import LargeScaleJitter, Mirror, Resize, ShortestSide
from workflow.training.semantic import SemanticCollation
from workflow.training.ssd import SsdCollation
from workflow.training.steps import Compose
from workflow.training.transformed import TransformedSample, transformable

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
    "TransformedSample",
    "TvTensorCollation",
    "load_recipe",
    "loaders",
    "transformable",
]
