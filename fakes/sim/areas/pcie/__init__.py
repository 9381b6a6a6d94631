"""A simulated PCI bus, and what goes wrong on it."""
