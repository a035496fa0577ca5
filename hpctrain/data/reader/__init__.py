"""Turns the sources' rows into batches: the catalog, the memory budget and the streaming."""
