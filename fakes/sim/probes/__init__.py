"""Probes on a simulated cluster."""
