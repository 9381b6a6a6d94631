"""A seeded cluster simulator: hardware state, the output it gives, and named faults."""
