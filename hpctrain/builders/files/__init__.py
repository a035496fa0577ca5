"""Which files a run has: at its start, after `init_from` or a resume, and as its data grows."""
