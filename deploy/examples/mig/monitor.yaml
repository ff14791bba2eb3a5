# Sees every GPU of its node with all partitions, busy or not, and holds none.
# Its namespace needs the label resource.kubernetes.io/admin-access=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: monitor
spec:
  spec:
    devices:
      requests:
        - name: all
          exactly:
            deviceClassName: monitor.gpugraft.io
            allocationMode: All
            adminAccess: true
            tolerations: [{operator: Exists}]
---
apiVersion: v1
kind: Pod
metadata:
  name: monitor
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: monitor}
  containers:
    - name: main
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
