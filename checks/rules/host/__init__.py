"""Checks of the host's kernel, memory and limits."""
