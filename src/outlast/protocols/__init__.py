"""Request bodies in, events out. No HTTP is involved, so the server and batch jobs share it."""
