"""Turn a list of samples into a model's batch."""
