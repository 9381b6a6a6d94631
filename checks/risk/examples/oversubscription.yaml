# What a tapered fabric costs a mixture-of-experts job. Compare with `--workload pipeline`.
version: 1
workload: all-to-all
designs:
  - name: non-blocking
    server: {gpu: H200, gpus: 8, nics: 8, nic_gbps: 400}
    fabric: {oversubscription: 1}
  - {name: "2:1", like: non-blocking, fabric: {oversubscription: 2}}
  - {name: "4:1", like: non-blocking, fabric: {oversubscription: 4}}
