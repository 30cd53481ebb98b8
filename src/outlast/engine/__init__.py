"""The caller's side: the public classes, the journal and the supervisor."""
