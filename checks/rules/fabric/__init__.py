"""Checks of the switch fabric."""
