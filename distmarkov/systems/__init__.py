"""Test systems with known answers."""
