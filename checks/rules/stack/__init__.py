"""Checks of CUDA, NCCL, MPI and UCX."""
