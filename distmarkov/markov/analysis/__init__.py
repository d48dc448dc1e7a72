"""Passage times, flux, metastable sets and observables of a chain."""
