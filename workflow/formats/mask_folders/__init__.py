"""Folders of masks: a PNG or a TIFF for each image, whose values are classes or objects."""
