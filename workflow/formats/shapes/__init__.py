"""The shapes that annotation tools draw, and turning them into masks."""
