"""The training loop, its step, and validation."""
