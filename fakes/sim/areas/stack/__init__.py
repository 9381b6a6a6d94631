"""CUDA, NCCL, MPI and UCX."""
