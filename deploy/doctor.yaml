# Runs `gpugraft doctor` on one node, before the install or while the driver is down.
# See docs/doctor.md. The pod is privileged: delete all this when you are done.
apiVersion: v1
kind: Namespace
metadata:
  name: gpugraft-doctor
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpugraft-doctor
  namespace: gpugraft-doctor
---
# RBAC has no verb for a dry run, which is how the API's features are found.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-doctor
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices, deviceclasses]
        operations: [CREATE]
  matchConditions:
    - name: is-doctor
      expression: request.userInfo.username == 'system:serviceaccount:gpugraft-doctor:gpugraft-doctor'
  validations:
    - expression: request.dryRun
      message: gpugraft doctor may make only dry runs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-doctor
spec:
  policyName: gpugraft-doctor
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpugraft-doctor
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, deviceclasses]
    verbs: [list, create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # A pod may still have a GPU from a device plugin.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpugraft-doctor
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpugraft-doctor
subjects:
  - kind: ServiceAccount
    name: gpugraft-doctor
    namespace: gpugraft-doctor
---
apiVersion: v1
kind: Pod
metadata:
  name: gpugraft-doctor
  namespace: gpugraft-doctor
spec:
  # nodeName: NODE
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  serviceAccountName: gpugraft-doctor
  enableServiceLinks: false
  restartPolicy: Never
  containers:
    - name: doctor
      image: localhost/gpugraft:0.1.0
      # The report is in the log. The pod then stays for kubectl exec.
      args: [doctor, --linger=1h]
      env:
        - name: GPUGRAFT_NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - {name: GPUGRAFT_HOST_ROOT, value: /host}
        # Keeps a container toolkit that is still installed out of this container.
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        # Make these agree with your values for the chart.
        - {name: GPUGRAFT_DRIVER_NAME, value: gpu.nvidia.com}
        - {name: GPUGRAFT_DRIVER_ROOT, value: ""}
        - {name: GPUGRAFT_KUBELET_DIR, value: /var/lib/kubelet}
        - {name: GPUGRAFT_STATE_DIR, value: /var/lib/gpugraft}
        - {name: GPUGRAFT_AUDIT_LOG, value: /var/log/gpugraft/audit.jsonl}
        - {name: GPUGRAFT_NRI_SOCKET, value: /var/run/nri/nri.sock}
        - {name: GPUGRAFT_CRI_SOCKET, value: ""}
        - {name: GPUGRAFT_BLOCK_TOOLKIT, value: "false"}
      securityContext:
        # NVML must open every GPU's device node.
        privileged: true
        readOnlyRootFilesystem: true
      volumeMounts:
        # Writable, to try the disks. Mounting the driver's folders one by one would create them.
        - {name: host, mountPath: /host, mountPropagation: HostToContainer}
  volumes:
    - name: host
      hostPath: {path: /, type: Directory}
