"""Measuring a drafter's gain, and finding out why it is small."""
