"""Folders and buckets in which a job creates files, each whole or not at all."""
