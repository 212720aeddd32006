"""Annotation files to one columnar table, and a part of that table to checked objects."""
