"""Llama and its close kin on a preallocated cache, with a step that replays as a graph."""
