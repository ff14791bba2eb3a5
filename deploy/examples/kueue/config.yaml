# Add the resources to Kueue's own configuration. Nodes in device-plugin mode need neither mapping.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  deviceClassMappings:
    # Claims and limits then draw on one quota.
    - name: nvidia.com/gpu
      deviceClassNames: [gpu.nvidia.com]
    # A partition counts by its size.
    - name: gpugraft.io/mig-memory
      deviceClassNames: [mig.nvidia.com]
      sources:
        - counter:
            name: memory
            driver: gpu.nvidia.com
            deviceSelector:
              cel: {expression: "device.attributes['gpu.nvidia.com'].type == 'mig'"}
