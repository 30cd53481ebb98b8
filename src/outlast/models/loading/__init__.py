"""Reads checkpoints and LoRA adapters."""
