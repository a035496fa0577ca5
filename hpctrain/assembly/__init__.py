"""Turns settings into objects once, and runs them."""
