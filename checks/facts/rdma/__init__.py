"""What RDMA adapters, their ports and their cables report."""
