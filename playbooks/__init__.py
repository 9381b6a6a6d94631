"""Fixes as data, and findings turned into plans."""
