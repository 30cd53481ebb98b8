"""Speculative decoding. A draft token counts only if it is the token that is then sampled, so no answer changes."""
