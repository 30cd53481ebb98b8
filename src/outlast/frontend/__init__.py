"""Text to `PreparedRequest`, and tokens back to text and events."""
