# A partition by the device plugin's limit. It takes Kubernetes 1.36.
apiVersion: v1
kind: Pod
metadata:
  name: mig-limit
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
      resources:
        limits:
          nvidia.com/mig-1g.5gb: 1
