description: NVIDIA HGX or DGX B200, eight GPUs on NVSwitch
gpu: {count: 8, model: B200, interconnect: nvlink, nvlinks: 18}
pcie: {generation: 5, width: 16}
