description: A node with RDMA adapters and no GPUs
gpu: {count: 0}
