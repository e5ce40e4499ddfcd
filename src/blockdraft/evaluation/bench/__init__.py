"""Measuring speed, and checking that the text stays the same."""
