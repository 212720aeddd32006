"""Ground truth and predictions in COCO's form, for pycocotools."""
