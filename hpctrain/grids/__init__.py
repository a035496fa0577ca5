"""Fields on a grid and over time: channels, residuals, scales and rollouts."""
