"""Pixel and box arithmetic, compiled by Numba.

Masks are never bitmaps here. An object is a list of vertical spans and a merged mask is a list of
changes from the row above, so that work follows outlines and not areas.

Each module has scalar logic for one item (an object, a tile, a RoI), which allocates nothing, a
compiled loop over a batch, and a plain function that allocates and calls that loop.
"""
