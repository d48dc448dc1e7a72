"""Ingest of source files and arrays: discovery, format readers, and the assembly of segments into trajectories."""
