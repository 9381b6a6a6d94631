"""Reading the fleet."""
