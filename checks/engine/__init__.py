"""Turns a snapshot into results by running the declared checks."""
