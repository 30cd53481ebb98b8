"""Model families, described over one shared decoder, and their checkpoints."""
