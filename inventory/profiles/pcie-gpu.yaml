# Count, model, lanes and NVLink bridges all vary between such servers: extend this profile to state them.
description: A server with PCIe GPUs
gpu: {interconnect: pcie}
