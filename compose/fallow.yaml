# The config of every Fallow service in compose.yaml.
cluster: simulated
kafka:
  brokers: kafka:19092
  partitions: 2
ledger:
  url: postgresql://fallow@postgres:5432/fallow
  provisional_every: 1m  # so that the open hour can be seen to fill
monitoring:
  listen: 0.0.0.0:8471
dashboard:
  listen: 0.0.0.0:8470
  hosts: [localhost]
  edit_policies: true
  tokens:
    # A container's port is not loopback, so it needs a token. Never use this one for a real cluster.
    visitor: {role: admin, token: simulated-fleet-not-a-secret}

prices:
  - match: {node.kubernetes.io/instance-type: p5.48xlarge}
    node_hour: 38.50
  - match: {fleet: on-prem}
    gpu_hour: 1.40
    committed: true
policies:
  - name: notebooks
    match: {framework: notebook}
    reclaim_after: 8h
    evict_bare_pods: true
  - name: serving
    match: {namespace: serving}
    reclaim_after: 8h
