"""What probes print, and how a run records which ones it meant to run."""
