"""From data in any form to this rank's micro-batches, on its device."""
