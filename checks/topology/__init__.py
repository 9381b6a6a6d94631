"""Nodes and fabrics as graphs."""
