"""The Behler-Parrinello potential. Only `description` can be imported without torch."""
