"""Console lines, the run folder's files and the HTML page. Nothing here calls a collective."""
