"""Turns prompts into `PreparedRequest`s, and generated tokens into text and events."""
