"""Reading and writing JSON numbers, PNG and zstd."""
