"""The Dask graph: plan, one task for each partition, finalise."""
