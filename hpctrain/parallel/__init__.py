"""How ranks share a step: summing gradients, dividing the update, and keeping replicas equal."""
