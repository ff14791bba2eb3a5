# Two GPUs that NVLink joins.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nvlink-pair
spec:
  spec:
    devices:
      requests:
        - name: pair
          exactly: {deviceClassName: gpu.nvidia.com, count: 2}
      constraints:
        - matchAttribute: gpu.nvidia.com/nvlinkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: nvlink-pair
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: nvlink-pair}
  containers:
    - name: main
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
