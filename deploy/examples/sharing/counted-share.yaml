# Two of a GPU's four shares. It takes values/four-shares.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: counted-share
spec:
  spec:
    devices:
      requests:
        - name: share
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests: {shares: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: counted-share
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: counted-share}
  containers:
    - name: main
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
