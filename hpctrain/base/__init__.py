"""Small helpers that any layer may use: errors, the log, sizes and times, and atomic writes."""
