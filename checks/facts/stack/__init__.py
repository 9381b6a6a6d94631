"""The software between a job and the hardware."""
