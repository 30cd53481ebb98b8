"""What a chat's reply may hold, and how its text is read as reasoning, content and tool calls."""
