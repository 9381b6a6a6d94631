"""A simulated InfiniBand subnet."""
