"""The optimiser, and the steps that apply it."""
