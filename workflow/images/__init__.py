"""Decode image files, whole or a window at a time."""
