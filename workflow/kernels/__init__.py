"""Pixel and box arithmetic, compiled by Numba.

An object's mask is a list of vertical spans, and a merged mask is a list of changes from the row
above. So the work grows with the length of the outlines, and not with the area.

Each module has scalar logic for one item (an object, a tile, a RoI), which allocates nothing, a
compiled loop over a batch, and a plain function that allocates and calls that loop.
"""
