"""Turns data of any form into this rank's micro-batches, on its device."""
