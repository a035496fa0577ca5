"""Tells what files hold, and how to train on them."""
