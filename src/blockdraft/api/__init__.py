"""The library: from names and text to a running model, and back to text."""
