"""The built-in models, and the scaling around any model."""
