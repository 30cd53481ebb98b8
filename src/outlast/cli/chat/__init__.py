"""`outlast chat`: a chat in the terminal, with a model in this process or on a server."""
