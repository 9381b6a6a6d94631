"""Recordings, the cluster simulator and scrubbing."""
