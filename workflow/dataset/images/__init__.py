"""Read and decode a data set's image files."""
