"""One module per suite. Each defines `tables(options)`, which yields its tables."""
