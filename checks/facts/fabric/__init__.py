"""What one node can learn about its InfiniBand subnet."""
