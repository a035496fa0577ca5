"""Console lines and HTML pages, from finished numbers. Nothing here calls a collective."""
