"""The built-in network, scaling, losses, and the model file."""
