# Two containers run side by side on one MIG partition.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mps-on-a-partition
spec:
  spec:
    devices:
      requests:
        - name: partition
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '3g.20gb'"}
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: MigDeviceConfig
              sharing:
                strategy: MPS
                mpsConfig: {defaultActiveThreadPercentage: 50}
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-on-a-partition
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: mps-on-a-partition}
  containers:
    - name: first
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && cuda-check && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
    - name: second
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && cuda-check && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
