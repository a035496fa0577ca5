"""Turns settings, data and the user's objects into a job, once."""
