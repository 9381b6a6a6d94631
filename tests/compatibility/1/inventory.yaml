version: 1
ssh: {user: admin, port: 22, identity_file: ~/.ssh/id_ed25519, known_hosts: ~/.ssh/known_hosts, sudo: auto}
groups:
  compute: {hosts: "gpu[001-003]", hardware: site}
overrides:
  gpu003: {ssh: {proxy_jump: bastion}}
profiles:
  site:
    extends: hgx-h100
    rdma: {rails: 8, rate_gbps: 400, link_layer: infiniband}
    floors: {rdma_gbps: 380}
thresholds:
  host.memlock: {fail_below_gib: 32}
waivers:
  - {check: host.governor, hosts: gpu002, reason: power trial, expires: 2030-01-31}
fabric: {topology: fat-tree}
checks: {skip: [fabric.sharp]}
probes: {burn_in_s: 300}
risk: {workload: data-parallel}
nightly: {name: east, remind_days: 7}
