"""Running the benchmarks that tuning asks for."""
