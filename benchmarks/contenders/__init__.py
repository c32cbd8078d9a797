"""One module per library, so that a process imports only those that it times."""
