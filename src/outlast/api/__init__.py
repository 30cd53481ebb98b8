"""The public classes and their arguments. vLLM's older spellings are translated here."""
