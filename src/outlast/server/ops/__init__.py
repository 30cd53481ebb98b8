"""The routes for operators: health, metrics, the tokenizer and LoRA adapters."""
