"""Sparse and low-rank transition operators, their spectra and their linear systems."""
