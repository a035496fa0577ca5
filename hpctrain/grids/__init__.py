"""Fields on a grid and over time: channels, residuals and rollouts."""
