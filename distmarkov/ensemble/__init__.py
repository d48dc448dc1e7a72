"""Ragged trajectories, their time axis, and the Zarr store that holds them."""
