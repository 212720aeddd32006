"""Pascal VOC: an XML file for each image, and the PNGs beside it."""
