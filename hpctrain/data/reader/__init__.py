"""From the sources' rows to batches: the catalog, the memory budget and the streaming."""
