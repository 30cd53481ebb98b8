"""From what the caller gave to checked token ids."""
