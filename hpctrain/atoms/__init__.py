"""Atoms and molecules: structure files and the built-in potential."""
