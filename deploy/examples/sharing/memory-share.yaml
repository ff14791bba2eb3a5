# 20Gi of a GPU that other namespaces may have shares of too. It takes values/memory-shares.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: memory-share
spec:
  spec:
    devices:
      requests:
        - name: share
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests: {memory: 20Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: memory-share
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: memory-share}
  containers:
    - name: main
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
