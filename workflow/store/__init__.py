"""The Zarr layout: its description, writing, reading and completion records."""
