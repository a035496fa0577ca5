"""Tasks, which call the model on a micro-batch and give loss terms, metrics and predictions."""
