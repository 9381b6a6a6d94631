"""Job traces: where the time went, why, and what to change."""
