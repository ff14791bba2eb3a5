# Serve the device plugin API, with NVIDIA's own config: four pods take turns on each GPU.
mode: device-plugin
devicePlugin:
  config: |
    version: v1
    sharing:
      timeSlicing:
        resources:
          - {name: nvidia.com/gpu, replicas: 4}
