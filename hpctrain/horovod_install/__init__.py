"""Builds Horovod against the installed torch and MPI, and tests it."""
