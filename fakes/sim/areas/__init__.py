"""Renderers and faults, by area."""
