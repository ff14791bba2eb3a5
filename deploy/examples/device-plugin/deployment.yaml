# A workload as it is written for NVIDIA's device plugin, GPU Feature Discovery and the container toolkit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: gpugraft.test/workload:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, nvidia-smi -L && exec sleep 86400]
          resources:
            limits:
              nvidia.com/gpu: 1
