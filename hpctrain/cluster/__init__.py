"""The job: who this rank is, how ranks talk, and how they fail together."""
