"""A sample: its sources, where they lie in its frame, and its objects."""
