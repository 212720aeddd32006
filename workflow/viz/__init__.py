"""Draw samples, with their masks, boxes and class names."""
