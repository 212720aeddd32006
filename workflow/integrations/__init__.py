"""One thin module for each trainer. See docs/trainers.md."""
