# Four replicas, each with four partitions of one A100 40GB: one for each container.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: partitions
spec:
  spec:
    devices:
      requests:
        - name: small-0
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '1g.5gb'"}
        - name: small-1
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '1g.5gb'"}
        - name: medium
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '2g.10gb'"}
        - name: large
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '3g.20gb'"}
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: partitions
spec:
  replicas: 4
  selector:
    matchLabels: {app: partitions}
  template:
    metadata:
      labels: {app: partitions}
    spec:
      terminationGracePeriodSeconds: 1
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: partitions}
      containers:
        - name: small-0
          image: gpugraft.test/workload:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
          resources:
            claims: [{name: gpus, request: small-0}]
        - name: small-1
          image: gpugraft.test/workload:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
          resources:
            claims: [{name: gpus, request: small-1}]
        - name: medium
          image: gpugraft.test/workload:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
          resources:
            claims: [{name: gpus, request: medium}]
        - name: large
          image: gpugraft.test/workload:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
          resources:
            claims: [{name: gpus, request: large}]
