"""The run folder: its files, their formats, and who may write them."""
