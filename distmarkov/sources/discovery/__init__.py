"""Listing of source files, and their grouping into runs by file name."""
