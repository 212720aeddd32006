"""Feed training: epochs, transforms and collations. See docs/training.md."""

from workflow.training.collate.classification import ClassificationCollation
from workflow.training.collate.collation import Collation
from workflow.training.collate.dense import DenseCollation
from workflow.training.collate.detr import DetrCollation
from workflow.training.collate.mask2former import Mask2FormerCollation
from workflow.training.collate.pytorch import (
    DetectionCollation,
    TransformAndCollate,
    TvTensorCollation,
)
from workflow.training.collate.semantic import SemanticCollation
from workflow.training.collate.ssd import SsdCollation
from workflow.training.collate.yolo_batches import YoloCollation
from workflow.training.loader.batches import Timings
from workflow.training.loader.loader import Loader
from workflow.training.loader.pairing import loaders
from workflow.training.transforms.choices import OneOf, RandomSizeCrop
from workflow.training.transforms.crops import Expand, FixedCrop, SampledCrop, Sampler
from workflow.training.transforms.effects import Blur, Clahe, Greyscale, SwapChannels
from workflow.training.transforms.letterbox import Letterbox, LongestSide
from workflow.training.transforms.mixing import CopyPaste, Mosaic
from workflow.training.transforms.object_crops import ObjectCrop
from workflow.training.transforms.photometric import Distort, Hsv, Normalise
from workflow.training.transforms.pipelines import Albumentations
from workflow.training.transforms.recipes import Recipe, load_recipe
from workflow.training.transforms.resizes import LargeScaleJitter, Resize, ShortestSide
from workflow.training.transforms.steps import Compose, transformable
from workflow.training.transforms.visible_objects import FitBoxes, MirrorPaste
from workflow.training.transforms.warps import Affine, Mirror, Rotate90

__all__ = [
    "Affine",
    "Albumentations",
    "Blur",
    "Clahe",
    "ClassificationCollation",
    "Collation",
    "Compose",
    "CopyPaste",
    "DenseCollation",
    "DetectionCollation",
    "DetrCollation",
    "Distort",
    "Expand",
    "FitBoxes",
    "FixedCrop",
    "Greyscale",
    "Hsv",
    "LargeScaleJitter",
    "Letterbox",
    "Loader",
    "LongestSide",
    "Mask2FormerCollation",
    "Mirror",
    "MirrorPaste",
    "Mosaic",
    "Normalise",
    "ObjectCrop",
    "OneOf",
    "RandomSizeCrop",
    "Recipe",
    "Resize",
    "Rotate90",
    "SampledCrop",
    "Sampler",
    "SemanticCollation",
    "ShortestSide",
    "SsdCollation",
    "SwapChannels",
    "Timings",
    "TransformAndCollate",
    "TvTensorCollation",
    "YoloCollation",
    "load_recipe",
    "loaders",
    "transformable",
]
