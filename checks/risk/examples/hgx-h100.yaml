# An HGX H100 server as it is usually built, and what each common mistake would cost it.
version: 1
workload: data-parallel
job_nodes: 64
designs:
  - name: HGX H100
    server: {gpu: H100, gpus: 8, nics: 8, nic_gbps: 400, pcie_switches: 8, nvme: 8, memory_channels: 8}
  - {name: ACS on, like: HGX H100, change: {acs: on}}
  - {name: no GPUDirect, like: HGX H100, change: {gpudirect: off}}
  - {name: half the DIMMs, like: HGX H100, change: {dimms: 0.5}}
