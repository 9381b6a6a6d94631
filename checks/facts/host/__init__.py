"""What the host's kernel and firmware say."""
