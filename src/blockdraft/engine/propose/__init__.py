"""Deciding which guesses a step verifies. Nothing here can change the text."""
