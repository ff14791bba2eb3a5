# MIG on a cluster with no partitionable devices, such as Kubernetes 1.32.
mig:
  layouts:
    - model: A100 80GB
      partitions: {1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1}
    - model: A100 40GB
      partitions: {1g.5gb: 2, 2g.10gb: 1, 3g.20gb: 1}
