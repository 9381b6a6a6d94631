"""Loading nodes: the scripts of each probe, and what keeps them safe."""
