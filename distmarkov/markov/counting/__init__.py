"""Transition counts by fold, as a reduction over blocks."""
