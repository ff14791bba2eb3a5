# kubectl apply refuses this, and names the field and its allowed values.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: refused
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig: {interval: Endless}
