"""The host's kernel, memory and limits."""
