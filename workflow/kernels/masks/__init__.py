"""Object masks as spans: rasterising, merging, moving and cropping them."""
