"""Loads the tokenizer, and turns text into token ids."""
