"""Checks of the PCIe paths between GPUs, RDMA adapters and the CPU."""
