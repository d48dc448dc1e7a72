"""Scanning, validation and joining of source files, and the decoding of their frames."""
