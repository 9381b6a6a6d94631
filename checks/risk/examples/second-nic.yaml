# Is a second NIC worth buying for a PCIe server with four GPUs?
version: 1
designs:
  - name: one NIC
    server: {gpu: L40S, gpus: 4, nics: 1, nic_gbps: 200, pcie_switches: 2}
  - {name: two NICs, like: one NIC, change: {add_nics: 1}}
  - {name: four NICs, like: one NIC, change: {add_nics: 3}}
