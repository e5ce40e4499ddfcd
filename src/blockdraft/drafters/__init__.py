"""Drafters on disk: their settings, their layouts, and which model each belongs to."""
