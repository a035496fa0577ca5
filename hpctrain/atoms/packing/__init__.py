"""Files of atoms and molecules."""
