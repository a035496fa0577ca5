"""The host: its launcher, scheduler, signals and devices. Nothing here talks to other ranks."""
