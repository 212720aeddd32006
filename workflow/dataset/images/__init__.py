"""A data set's images: in their files, or in the store."""
