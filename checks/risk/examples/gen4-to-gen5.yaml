# 400 Gb/s adapters in a PCIe Gen4 server, and in the same server at Gen5.
version: 1
designs:
  - name: Gen4, 200 Gb/s
    server: {gpu: H100, gpus: 8, nics: 8, nic_gbps: 200, pcie_generation: 4}
  - {name: "Gen4, 400 Gb/s", like: "Gen4, 200 Gb/s", change: {nic_gbps: 400}}
  - {name: "Gen5, 400 Gb/s", like: "Gen4, 400 Gb/s", change: {pcie_generation: 5}}
