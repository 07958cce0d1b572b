"""Correct every scan under a folder, here or on a Dask cluster."""
