description: NVIDIA HGX or DGX A100, eight GPUs on NVSwitch
gpu: {count: 8, model: A100, interconnect: nvlink, nvlinks: 12}
pcie: {generation: 4, width: 16}
# The acceptance floors that Azure's node health checks publish for this board.
floors: {host_copy_gbyte_s: 21, p2p_gbyte_s: 235, allreduce_gbyte_s: 228}
