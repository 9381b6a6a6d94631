"""Checks of RDMA adapters, their ports and their cables."""
