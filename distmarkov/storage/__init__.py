"""Directories and object stores, Zarr chunks, manifests and content hashes."""
