"""Sweeps: grids of cached tasks on a dask cluster. Importing them loads no torch."""
