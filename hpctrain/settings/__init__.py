"""The one flat set of settings, from flags, YAML or keywords. Importing loads no torch."""
