"""From prompts to batches: the target's answers, and the anchors to learn at."""
