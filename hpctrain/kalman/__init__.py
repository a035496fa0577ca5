"""The Kalman filter and other gathered optimizers as a run's update."""
