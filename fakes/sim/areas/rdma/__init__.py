"""Simulated RDMA adapters."""
