"""Large images as tiles, and predictions on tiles as those on whole images."""
