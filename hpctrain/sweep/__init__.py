"""Many runs from one file: trials, SLURM arrays and their ranking. Only training loads torch."""
