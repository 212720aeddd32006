"""COCO's JSON and its relatives: LVIS, stuff, panoptic, results and SA-1B."""
