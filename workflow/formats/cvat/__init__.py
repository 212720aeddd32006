"""CVAT's own XML, version 1.1."""
