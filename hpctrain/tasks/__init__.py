"""What a micro-batch computes: the model's call, its loss terms and its metrics."""
