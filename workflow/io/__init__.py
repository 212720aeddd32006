"""Bytes from a folder or a URL, whatever they hold."""
