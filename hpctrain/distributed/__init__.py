"""The ranks of a job: how they meet, talk, exchange gradients and fail together."""
