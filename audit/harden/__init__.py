"""Changing nodes: reading their state, holding them, and making or undoing one fix."""
