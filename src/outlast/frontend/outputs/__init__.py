"""From token ids to what the caller reads."""
