"""Box arithmetic: overlaps, matching, sampling and regression targets."""
