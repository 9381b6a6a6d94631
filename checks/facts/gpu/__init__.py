"""What the NVIDIA driver, its services and the BMC say of GPUs."""
