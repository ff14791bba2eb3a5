# Two containers take turns on one GPU, and two run side by side on another.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: time-slicing-and-mps
spec:
  spec:
    devices:
      requests:
        - name: sliced
          exactly: {deviceClassName: gpu.nvidia.com}
        - name: mps
          exactly: {deviceClassName: gpu.nvidia.com}
      config:
        - requests: [sliced]
          opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig: {interval: Long}
        - requests: [mps]
          opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
                mpsConfig:
                  defaultActiveThreadPercentage: 50
                  defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing-and-mps
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: time-slicing-and-mps}
  containers:
    - name: sliced-0
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && cuda-check && exec sleep 3600"]
      resources:
        claims: [{name: gpus, request: sliced}]
    - name: sliced-1
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && cuda-check && exec sleep 3600"]
      resources:
        claims: [{name: gpus, request: sliced}]
    - name: mps-0
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && cuda-check && exec sleep 3600"]
      resources:
        claims: [{name: gpus, request: mps}]
    - name: mps-1
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && cuda-check && exec sleep 3600"]
      resources:
        claims: [{name: gpus, request: mps}]
