"""Bytes at a path or a URL. This is the only package that knows of file systems."""
