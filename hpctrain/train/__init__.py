"""The loop, and what it feeds on, measures and saves."""
