"""Start, join and check Dask clusters, and run tasks on them."""
