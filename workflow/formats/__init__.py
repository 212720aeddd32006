"""The input formats. docs/architecture.md shows how to add one."""
