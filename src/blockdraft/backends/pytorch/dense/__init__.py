"""Dense Llama and Qwen3 on a preallocated cache, with a decoding step that replays as a graph."""
