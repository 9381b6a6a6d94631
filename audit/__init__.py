"""Everything that acts: commands, connections, files on disk."""
