"""Where guesses come from. No source knows of another, and `base.py` says what each must do."""
