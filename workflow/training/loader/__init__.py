"""Epochs of batches: their order, each rank's share, and making them in the background."""
