# Two pods in one NVLink clique that may share GPU memory. It needs computeDomains.enabled.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: training
spec:
  channel:
    resourceClaimTemplate:
      name: training-channel
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {app: training}
    spec:
      restartPolicy: Never
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: nvidia.com/gpu.clique
              labelSelector:
                matchLabels: {app: training}
      resourceClaims:
        - name: channel
          resourceClaimTemplateName: training-channel
      containers:
        - name: main
          image: gpugraft.test/workload:latest
          imagePullPolicy: IfNotPresent
          command: [ls, /dev/nvidia-caps-imex-channels]
          resources:
            limits:
              nvidia.com/gpu: 1
            claims:
              - name: channel
