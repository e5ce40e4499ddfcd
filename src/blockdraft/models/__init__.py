"""What a model computes and where its weights are, whatever runs it."""
