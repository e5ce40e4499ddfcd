"""The drafter as it is trained: its weights, its selector and its loss."""
