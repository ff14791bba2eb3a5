# Gets the first GPU of a node even while that has a fault or is in quarantine.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: diagnose
spec:
  spec:
    devices:
      requests:
        - name: suspect
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel: {expression: "device.attributes['gpu.nvidia.com'].index == 0"}
            tolerations:
              - {key: gpugraft.io/unhealthy, operator: Exists}
              - {key: gpugraft.io/quarantined, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  name: diagnose
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: diagnose}
  containers:
    - name: main
      image: gpugraft.test/workload:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "nvidia-smi -L && exec sleep 3600"]
      resources:
        claims: [{name: gpus}]
