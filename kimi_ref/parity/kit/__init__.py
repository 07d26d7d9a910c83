"""The kit: one folder with a checkpoint, the probes and their golden results, for any language."""
