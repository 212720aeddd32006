"""Augmentation steps, and recipes of them."""
