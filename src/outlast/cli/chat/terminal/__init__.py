"""The chat as a person sees it: the line editor, and answers rendered as they arrive."""
