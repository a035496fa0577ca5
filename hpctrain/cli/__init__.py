"""The command line: the only layer that knows flags and exit codes."""
