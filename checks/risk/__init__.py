"""Coupling risk: what memory traffic and network traffic cost each other."""
