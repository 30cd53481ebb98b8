"""Work that a request can make arbitrarily slow, and which therefore runs only in a `Sandbox`."""
