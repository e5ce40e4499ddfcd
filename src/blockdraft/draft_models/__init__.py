"""Any small language model as a source of guesses, whatever its tokenizer."""
