description: NVIDIA HGX or DGX H100, eight GPUs on NVSwitch
gpu: {count: 8, model: H100, interconnect: nvlink, nvlinks: 18}
pcie: {generation: 5, width: 16}
# The acceptance floors that Azure's node health checks publish for this board.
floors: {host_copy_gbyte_s: 48, p2p_gbyte_s: 335, allreduce_gbyte_s: 460}
