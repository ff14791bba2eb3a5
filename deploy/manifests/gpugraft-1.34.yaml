# gpugraft for Kubernetes 1.34 and 1.35. `make manifests` renders this from the chart.
---
apiVersion: v1
kind: Namespace
metadata:
  name: "gpugraft"
  labels:
    app.kubernetes.io/instance: gpugraft
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/version: 0.1.0
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
  annotations:
    # It may hold more than this release.
    helm.sh/resource-policy: keep
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpugraft
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpugraft
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [update]
  # From 1.36 this is needed too, and holds only for the claims of the pod's own node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    verbs: [associated-node:update]
    resourceNames: ["gpu.nvidia.com", monitor.gpugraft.io]
  # Only the Pod says which container uses which claim.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # The Node owns its slices, and tells of the kubelet and of device plugins.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# It has no Nodes, since they list the images of all tenants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpugraft-viewer
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, deviceclasses]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpugraft
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpugraft
subjects:
  - kind: ServiceAccount
    name: gpugraft
    namespace: "gpugraft"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpugraft
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
rules:
  # Its own tells a first start how many others there are.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpugraft-mps
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpugraft
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpugraft
subjects:
  - kind: ServiceAccount
    name: gpugraft
    namespace: "gpugraft"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpugraft-mps
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpugraft-mps
subjects:
  - kind: ServiceAccount
    name: gpugraft
    namespace: "gpugraft"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpugraft
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpugraft
      app.kubernetes.io/instance: "gpugraft"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpugraft
        app.kubernetes.io/name: gpugraft
        app.kubernetes.io/version: 0.1.0
      annotations:
        gpugraft.io/wanted-mps-revision: "a42ac382168642d5"
    spec:
      serviceAccountName: gpugraft
      # To kill a container that lacks its GPU before it can exit with 0.
      hostPID: true
      # A Service named gpugraft would otherwise set GPUGRAFT_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: gpugraft
          image: "localhost/gpugraft:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --audit-max-file-size=20Mi
            - --audit-max-files=5
            - --audit-stdout=true
            - --log-format=text
            - --log-level=info
          env:
            # These are variables, so that status, doctor and audit have them too.
            - {name: GPUGRAFT_HOST_ROOT, value: /host}
            - {name: GPUGRAFT_DRIVER_NAME, value: "gpu.nvidia.com"}
            - {name: GPUGRAFT_KUBELET_DIR, value: "/var/lib/kubelet"}
            - {name: GPUGRAFT_STATE_DIR, value: "/var/lib/gpugraft"}
            - {name: GPUGRAFT_NRI_SOCKET, value: "/var/run/nri/nri.sock"}
            - {name: GPUGRAFT_CRI_SOCKET, value: ""}
            - {name: GPUGRAFT_AUDIT_LOG, value: "/var/log/gpugraft/audit.jsonl"}
            - {name: GPUGRAFT_STANDBY, value: "true"}
            - name: GPUGRAFT_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Keeps a container toolkit that is still installed out of this container.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            - {name: GPUGRAFT_EXTENDED_RESOURCE_NAME, value: "nvidia.com/gpu"}
            - {name: GPUGRAFT_MODE, value: dra}
            - {name: GPUGRAFT_NODE_LABELS, value: "true"}
            - {name: GPUGRAFT_DRIVER_ROOT, value: ""}
            - {name: GPUGRAFT_BLOCK_TOOLKIT, value: "false"}
            - {name: GPUGRAFT_DAEMON_SET, value: "gpugraft/gpugraft"}
            - name: GPUGRAFT_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # NVML must open every GPU's device node.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # A driver container's files may be mounted after this pod has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: plugin, mountPath: /var/lib/kubelet/plugins/gpu.nvidia.com}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: state, mountPath: /var/lib/gpugraft}
            - {name: audit, mountPath: /var/log/gpugraft}
            - {name: run, mountPath: /run/gpugraft, mountPropagation: HostToContainer}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: plugin
          hostPath: {path: /var/lib/kubelet/plugins/gpu.nvidia.com, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: state
          hostPath: {path: /var/lib/gpugraft, type: DirectoryOrCreate}
        - name: audit
          hostPath: {path: /var/log/gpugraft, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpugraft-standby
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/instance: gpugraft
    app.kubernetes.io/name: gpugraft-standby
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: gpugraft
      app.kubernetes.io/name: gpugraft-standby
  # However the driver is replaced, an old standby leaves only once a new one is connected.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpugraft
        app.kubernetes.io/name: gpugraft-standby
    spec:
      # The account is for OpenShift's SCC. The pod has no token.
      serviceAccountName: gpugraft
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: standby
          image: "localhost/gpugraft:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - standby
            - --audit-max-file-size=20Mi
            - --audit-max-files=5
            - --audit-stdout=true
            - --log-format=text
            - --log-level=info
          env:
            # These are variables, so that status, doctor and audit have them too.
            - {name: GPUGRAFT_HOST_ROOT, value: /host}
            - {name: GPUGRAFT_DRIVER_NAME, value: "gpu.nvidia.com"}
            - {name: GPUGRAFT_KUBELET_DIR, value: "/var/lib/kubelet"}
            - {name: GPUGRAFT_STATE_DIR, value: "/var/lib/gpugraft"}
            - {name: GPUGRAFT_NRI_SOCKET, value: "/var/run/nri/nri.sock"}
            - {name: GPUGRAFT_CRI_SOCKET, value: ""}
            - {name: GPUGRAFT_AUDIT_LOG, value: "/var/log/gpugraft/audit.jsonl"}
            - {name: GPUGRAFT_STANDBY, value: "true"}
            - name: GPUGRAFT_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Keeps a container toolkit that is still installed out of this container.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          ports:
            - name: http
              containerPort: 8080
          # Connecting may have to wait for a graceful stop, for up to an hour.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 7200
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 3
          resources:
            requests:
              cpu: 5m
              memory: 16Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # It reaches the runtime's sockets under any SELinux policy, and makes device nodes on the host.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/gpugraft}
            - {name: audit, mountPath: /var/log/gpugraft}
            - {name: run, mountPath: /run/gpugraft, mountPropagation: HostToContainer}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          hostPath: {path: /var/lib/gpugraft, type: DirectoryOrCreate}
        - name: audit
          hostPath: {path: /var/log/gpugraft, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpugraft-mps
  namespace: "gpugraft"
  labels:
    app.kubernetes.io/instance: gpugraft
    app.kubernetes.io/name: gpugraft-mps
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: gpugraft
      app.kubernetes.io/name: gpugraft-mps
  # Jobs die with their daemon, so the driver replaces this pod when it has none.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpugraft
        app.kubernetes.io/name: gpugraft-mps
      annotations:
        gpugraft.io/mps-revision: "a42ac382168642d5"
    spec:
      # The account is for OpenShift's SCC. The pod has no token.
      serviceAccountName: gpugraft
      automountServiceAccountToken: false
      # A daemon tells its clients apart by their process IDs.
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: mps
          image: "localhost/gpugraft:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [mps, --log-format=text]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests:
              cpu: 5m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # It opens any GPU, and mounts a tmpfs for each daemon.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpugraft, readOnly: true}
            - {name: run, mountPath: /run/gpugraft, mountPropagation: Bidirectional}
      volumes:
        - name: state
          hostPath: {path: /var/lib/gpugraft, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
  extendedResourceName: nvidia.com/gpu
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: monitor.gpugraft.io
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && (device.attributes['gpu.nvidia.com'].type == 'monitor' || device.attributes['gpu.nvidia.com'].type == 'gpu' && !('partitionable' in device.attributes['gpu.nvidia.com']) && !('hasMonitor' in device.attributes['gpu.nvidia.com'])) || device.driver == 'monitor.gpugraft.io'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.6gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.6gb'
  extendedResourceName: nvidia.com/mig-1g.6gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 2g.12gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.12gb'
  extendedResourceName: nvidia.com/mig-2g.12gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 4g.24gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.24gb'
  extendedResourceName: nvidia.com/mig-4g.24gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.5gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.5gb'
  extendedResourceName: nvidia.com/mig-1g.5gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 2g.10gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.10gb'
  extendedResourceName: nvidia.com/mig-2g.10gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 3g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.20gb'
  extendedResourceName: nvidia.com/mig-3g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 4g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.20gb'
  extendedResourceName: nvidia.com/mig-4g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 7g.40gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.40gb'
  extendedResourceName: nvidia.com/mig-7g.40gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.10gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
  extendedResourceName: nvidia.com/mig-1g.10gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.20gb'
  extendedResourceName: nvidia.com/mig-1g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 2g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.20gb'
  extendedResourceName: nvidia.com/mig-2g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 3g.40gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
  extendedResourceName: nvidia.com/mig-3g.40gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 4g.40gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.40gb'
  extendedResourceName: nvidia.com/mig-4g.40gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 7g.80gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.80gb'
  extendedResourceName: nvidia.com/mig-7g.80gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.18gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.18gb'
  extendedResourceName: nvidia.com/mig-1g.18gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.35gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.35gb'
  extendedResourceName: nvidia.com/mig-1g.35gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 2g.35gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.35gb'
  extendedResourceName: nvidia.com/mig-2g.35gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 3g.71gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.71gb'
  extendedResourceName: nvidia.com/mig-3g.71gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 4g.71gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.71gb'
  extendedResourceName: nvidia.com/mig-4g.71gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 7g.141gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.141gb'
  extendedResourceName: nvidia.com/mig-7g.141gb
---
# Refuses the config and the requests that the driver would refuse on any hardware.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-config
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  # The driver checks again, so config that is too costly to judge is left to it.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      # Their specs cannot be changed.
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [deviceclasses]
        operations: [CREATE, UPDATE]
  variables:
    - name: path
      expression: >-
        {'ResourceClaim': 'spec.devices.config', 'ResourceClaimTemplate': 'spec.spec.devices.config',
          'DeviceClass': 'spec.config'}[request.kind.kind]
    - name: config
      expression: >-
        (request.kind.kind == 'DeviceClass' ? object.?spec.?config :
          request.kind.kind == 'ResourceClaim' ? object.?spec.?devices.?config : object.?spec.?spec.?devices.?config).orValue([])
    - name: oldConfig
      expression: "request.operation == 'UPDATE' ? oldObject.?spec.?config.orValue([]) : []"
    # Lists of the objects to judge. Each has its path in `at` and its value in `v`.
    - name: blocks
      expression: >-
        [0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31].map(i,
          i < size(variables.config) && variables.config[i].?opaque.?driver.orValue('') == 'gpu.nvidia.com' &&
            !(variables.config[i] in variables.oldConfig),
          {'at': dyn(variables.path + '[' + string(i) + '].opaque.parameters'), 'v': dyn(variables.config[i].opaque.parameters),
            'apiVersion': dyn(variables.config[i].opaque.parameters.?apiVersion.orValue('')),
            'kind': dyn(variables.config[i].opaque.parameters.?kind.orValue(''))})
    - name: own
      expression: variables.blocks.filter(o, o.apiVersion == 'gpugraft.io/v1alpha1' && o.kind == 'ClaimConfig')
    - name: nvidia
      expression: variables.blocks.filter(o, o.apiVersion == 'resource.nvidia.com/v1beta1' && o.kind in ['GpuConfig', 'MigDeviceConfig'])
    - name: vfio
      expression: variables.blocks.filter(o, o.apiVersion == 'resource.nvidia.com/v1beta1' && o.kind == 'VfioDeviceConfig')
    - name: iommu
      expression: >-
        variables.vfio.map(o, type(o.v.?iommu.orValue(null)) == map, {'at': dyn(o.at + '.iommu'), 'v': dyn(o.v.iommu)})
    - name: sharing
      expression: >-
        variables.nvidia.map(o, type(o.v.?sharing.orValue(null)) == map,
          {'at': dyn(o.at + '.sharing'), 'v': dyn(o.v.sharing), 'kind': dyn(o.kind), 'strategy': dyn(o.v.sharing.?strategy.orValue(''))})
    - name: timeSlicingConfig
      expression: >-
        variables.sharing.map(o, type(o.v.?timeSlicingConfig.orValue(null)) == map,
          {'at': dyn(o.at + '.timeSlicingConfig'), 'v': dyn(o.v.timeSlicingConfig)})
    - name: mpsConfig
      expression: >-
        variables.sharing.map(o, type(o.v.?mpsConfig.orValue(null)) == map,
          {'at': dyn(o.at + '.mpsConfig'), 'v': dyn(o.v.mpsConfig)})
    # Here `v` maps a device, or '' for all of them, to its limit.
    - name: limits
      expression: >-
        variables.mpsConfig.map(o, o.v.?defaultPinnedDeviceMemoryLimit.orValue(null) != null,
          {'at': dyn(o.at + '.defaultPinnedDeviceMemoryLimit'), 'v': dyn({'': o.v.defaultPinnedDeviceMemoryLimit})}) +
        variables.mpsConfig.map(o, type(o.v.?defaultPerDevicePinnedMemoryLimit.orValue(null)) == map,
          {'at': dyn(o.at + '.defaultPerDevicePinnedMemoryLimit'), 'v': dyn(o.v.defaultPerDevicePinnedMemoryLimit)})
    # Lists of messages. A field that is null counts as absent.
    - name: badHeaders
      expression: >-
        variables.blocks.map(o, o.apiVersion != 'gpugraft.io/v1alpha1' && (o.apiVersion != 'resource.nvidia.com/v1beta1' || o.kind == 'ClaimConfig'),
          o.at + '.apiVersion: must be resource.nvidia.com/v1beta1 for a GpuConfig, MigDeviceConfig or VfioDeviceConfig, or gpugraft.io/v1alpha1 for a ClaimConfig') +
        variables.blocks.map(o, o.apiVersion == 'gpugraft.io/v1alpha1' ? o.kind != 'ClaimConfig' : !(o.kind in ['GpuConfig', 'MigDeviceConfig', 'VfioDeviceConfig', 'ClaimConfig']),
          o.at + '.kind: must be GpuConfig, MigDeviceConfig or VfioDeviceConfig in resource.nvidia.com/v1beta1, or ClaimConfig in gpugraft.io/v1alpha1')
    - name: unknownFields
      expression: >-
        variables.iommu.map(o, o.v.map(name, !(name in ["backendPolicy","enableAPIDevice"]),
          o.at + '.' + name + ': unknown field (known here: backendPolicy, enableAPIDevice)')).map(found, size(found) > 0, found[0]) +
        variables.mpsConfig.map(o, o.v.map(name, !(name in ["defaultActiveThreadPercentage","defaultPinnedDeviceMemoryLimit","defaultPerDevicePinnedMemoryLimit","multiUser"]),
          o.at + '.' + name + ': unknown field (known here: defaultActiveThreadPercentage, defaultPinnedDeviceMemoryLimit, defaultPerDevicePinnedMemoryLimit, multiUser)')).map(found, size(found) > 0, found[0]) +
        variables.nvidia.map(o, o.v.map(name, !(name in ["apiVersion","kind","sharing"]),
          o.at + '.' + name + ': unknown field (known here: apiVersion, kind, sharing)')).map(found, size(found) > 0, found[0]) +
        variables.own.map(o, o.v.map(name, !(name in ["apiVersion","kind","capabilities","cudaCompat","extraDevices","powerLimitWatts","gpuClockMHz"]),
          o.at + '.' + name + ': unknown field (known here: apiVersion, kind, capabilities, cudaCompat, extraDevices, powerLimitWatts, gpuClockMHz)')).map(found, size(found) > 0, found[0]) +
        variables.sharing.map(o, o.v.map(name, !(name in ["strategy","timeSlicingConfig","mpsConfig"]),
          o.at + '.' + name + ': unknown field (known here: strategy, timeSlicingConfig, mpsConfig)')).map(found, size(found) > 0, found[0]) +
        variables.timeSlicingConfig.map(o, o.v.map(name, !(name in ["interval"]),
          o.at + '.' + name + ': unknown field (known here: interval)')).map(found, size(found) > 0, found[0]) +
        variables.vfio.map(o, o.v.map(name, !(name in ["apiVersion","kind","iommu"]),
          o.at + '.' + name + ': unknown field (known here: apiVersion, kind, iommu)')).map(found, size(found) > 0, found[0]) +
        []
    - name: badTypes
      expression: >-
        variables.own.map(o, o.v.?cudaCompat.orValue(null) != null && type(o.v.cudaCompat) != bool,
          o.at + '.cudaCompat: must be true or false, without quotes') +
        variables.nvidia.map(o, o.v.?sharing.orValue(null) != null && type(o.v.sharing) != map,
          o.at + '.sharing: must be an object') +
        variables.sharing.map(o, o.v.?timeSlicingConfig.orValue(null) != null && type(o.v.timeSlicingConfig) != map,
          o.at + '.timeSlicingConfig: must be an object') +
        variables.sharing.map(o, o.v.?mpsConfig.orValue(null) != null && type(o.v.mpsConfig) != map,
          o.at + '.mpsConfig: must be an object') +
        variables.mpsConfig.map(o, o.v.?defaultPerDevicePinnedMemoryLimit.orValue(null) != null && type(o.v.defaultPerDevicePinnedMemoryLimit) != map,
          o.at + '.defaultPerDevicePinnedMemoryLimit: must be an object') +
        variables.mpsConfig.map(o, o.v.?multiUser.orValue(null) != null && type(o.v.multiUser) != bool,
          o.at + '.multiUser: must be true or false, without quotes') +
        variables.vfio.map(o, o.v.?iommu.orValue(null) != null && type(o.v.iommu) != map,
          o.at + '.iommu: must be an object') +
        variables.iommu.map(o, o.v.?enableAPIDevice.orValue(null) != null && type(o.v.enableAPIDevice) != bool,
          o.at + '.enableAPIDevice: must be true or false, without quotes') +
        variables.own.map(o, [o.v.?powerLimitWatts.orValue(null)].exists(n, n != null && (type(n) != int || n < 1 || n > 99999)),
          o.at + '.powerLimitWatts: must be a whole number from 1 to 99999, with no quotes and no unit') +
        variables.own.map(o, [o.v.?gpuClockMHz.orValue(null)].exists(n, n != null && (type(n) != int || n < 1 || n > 99999)),
          o.at + '.gpuClockMHz: must be a whole number from 1 to 99999, with no quotes and no unit') +
        variables.iommu.map(o, o.v.?backendPolicy.orValue(null) != null && !(o.v.backendPolicy in ['', 'LegacyOnly', 'PreferIommuFD']),
          o.at + '.backendPolicy: must be LegacyOnly or PreferIommuFD')
    - name: badSharing
      expression: >-
        variables.sharing.map(o, !(o.strategy in ['TimeSlicing', 'MPS']),
          o.at + '.strategy: must be TimeSlicing or MPS') +
        variables.sharing.map(o, o.v.?timeSlicingConfig.orValue(null) != null && (o.strategy == 'MPS' || o.kind != 'GpuConfig'),
          o.at + '.timeSlicingConfig: goes only with the strategy TimeSlicing in a GpuConfig') +
        variables.sharing.map(o, o.v.?mpsConfig.orValue(null) != null && o.strategy == 'TimeSlicing',
          o.at + '.mpsConfig: goes only with the strategy MPS') +
        variables.timeSlicingConfig.map(o, o.v.?interval.orValue(null) != null && !(o.v.interval in ['Default', 'Short', 'Medium', 'Long']),
          o.at + '.interval: must be Default, Short, Medium or Long') +
        variables.mpsConfig.map(o, [o.v.?defaultActiveThreadPercentage.orValue(null)].exists(n, n != null && (type(n) != int || n < 0 || n > 100)),
          o.at + '.defaultActiveThreadPercentage: must be a whole number from 0 to 100, without quotes')
    # The pattern and the length keep absurd exponents away from the quantity parser.
    - name: badLimits
      expression: >-
        variables.limits.map(o, o.v.map(device,
          ![o.v[device]].all(limit,
            (type(limit) == int || type(limit) == double ||
              type(limit) == string && size(limit.trim()) <= 24 && limit.matches('^ *[-+.0-9]+([eE][-+0-9i]{0,3}|[numkKMGTP]i?)? *$')) &&
            [string(limit).trim()].all(text, isQuantity(text) && !quantity(text).isLessThan(quantity('1Mi')))),
          o.at + (device == '' ? '' : '[' + device + ']') + ': must be a quantity of at least 1Mi, such as 10Gi')).map(found, size(found) > 0, found[0])
    # U+0130 is the one letter outside ASCII that the driver lowers into one of these names.
    - name: badNames
      expression: >-
        variables.own.map(o, o.v.?capabilities.orValue(null) != null && (type(o.v.capabilities) != list ||
            !o.v.capabilities.all(name, type(name) == string && name.trim().replace('\u0130', 'i').lowerAscii() in ["compute","utility","video","graphics","display","ngx","all"])),
          o.at + '.capabilities: must be a list with any of compute, utility, video, graphics, display, ngx, all') +
        variables.own.map(o, o.v.?extraDevices.orValue(null) != null && (type(o.v.extraDevices) != list ||
            !o.v.extraDevices.all(name, type(name) == string && name.trim().replace('\u0130', 'i').lowerAscii() in ["gdrcopy","gds","nvswitch"])),
          o.at + '.extraDevices: must be a list with any of gdrcopy, gds, nvswitch') +
        []
    # No driver would ever read these. Forks of NVIDIA's driver have its kinds too, so for those the name must be a near miss.
    - name: badDrivers
      expression: >-
        [0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31].map(i,
          i < size(variables.config) && has(variables.config[i].opaque) && [variables.config[i].opaque].exists(o,
            o.driver != 'gpu.nvidia.com' && (
              o.driver.lowerAscii().contains('gpugraft') ||
              o.parameters.?apiVersion.orValue('') == 'gpugraft.io/v1alpha1' ||
              o.parameters.?apiVersion.orValue('') == 'resource.nvidia.com/v1beta1' && o.parameters.?kind.orValue('') in ['GpuConfig', 'MigDeviceConfig'] &&
                !(o.driver in ['gpu.nvidia.com', 'compute-domain.nvidia.com']) &&
                (o.driver.lowerAscii() == 'gpu.nvidia.com' || o.driver.lowerAscii().matches('nvidia|^(gpu|mig)([.-]|$)')))) &&
            !(variables.config[i] in variables.oldConfig),
          variables.path + '[' + string(i) + '].opaque.driver: must be gpu.nvidia.com, the name of the driver; config for ' +
            variables.config[i].opaque.driver + ' would be ignored')
    # It is null in a claim with no request.
    - name: written
      expression: "(request.kind.kind == 'ResourceClaim' ? object.?spec.?devices.?requests : object.?spec.?spec.?devices.?requests).orValue([])"
    # A list for each request, of itself or its alternatives. Only v1beta1 lacks `exactly`.
    - name: requests
      expression: >-
        (dyn(variables.written) == null ? [] : variables.written).map(r,
          size(r.?firstAvailable.orValue([])) > 0 ?
            r.firstAvailable.map(s, {'at': dyn('request ' + r.name + '/' + s.name), 'v': dyn(s)}) :
            [{'at': dyn('request ' + r.name), 'v': dyn(r.?exactly.orValue(r))}])
    - name: badAmounts
      expression: >-
        variables.requests.map(all, all.map(o, o.v.?capacity.?requests.orValue({}).map(name,
          (name == 'gpu.nvidia.com/memory' ||
            name == 'memory' && o.v.deviceClassName.matches('^(gpu[.]nvidia[.]com|(.*[.])?mig[.]nvidia[.]com|monitor[.]gpugraft[.]io)$')) &&
          [string(o.v.capacity.requests[name])].exists(text, !text.matches('[eE][-+]?[0-9]{3}') &&
            quantity(text).isGreaterThan(quantity('0')) && quantity(text).isLessThan(quantity('1Mi'))),
          o.at + ': capacity.requests.' + name + ' is ' + string(o.v.capacity.requests[name]) +
            ' bytes, which is less than 1Mi; give it a unit, as in 20000Mi or 20Gi')
        ).filter(found, size(found) > 0)).map(found, size(found) > 0, found[0][0])
    # This class holds whole GPUs too, and no quota on those counts it.
    - name: badMonitors
      expression: >-
        variables.requests.map(all, all.filter(o, o.v.?deviceClassName.orValue('') == 'monitor.gpugraft.io' && !o.v.?adminAccess.orValue(false))
        ).map(found, size(found) > 0, found[0].at +
          ': the class monitor.gpugraft.io is only for adminAccess: true, which firstAvailable cannot have; to use a GPU, ask for the class gpu.nvidia.com')
    - name: problems
      expression: >-
        variables.badDrivers + variables.badHeaders + variables.unknownFields + variables.badTypes + variables.badSharing +
        variables.badLimits + variables.badNames
  validations:
    - expression: size(variables.problems) == 0
      # The API server drops a message that is over 5 KiB or has a line break.
      messageExpression: >-
        [0, 1, 2, 3, 4].map(i, i < size(variables.problems), string(variables.problems[i])).join('; ').replace('\n', ' ')
      message: the config for gpu.nvidia.com is not valid
    - expression: size(variables.badAmounts) == 0
      messageExpression: string(variables.badAmounts[0])
      message: capacity.requests.memory must be at least 1Mi
    - expression: size(variables.badMonitors) == 0
      messageExpression: string(variables.badMonitors[0])
      message: the class monitor.gpugraft.io is only for admin access
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-own-slices
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["resource.k8s.io"]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-gpugraft
      expression: request.userInfo.username == 'system:serviceaccount:gpugraft:gpugraft'
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: slice
      expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
    - expression: variables.node != ''
      message: gpugraft may write ResourceSlices only with the token of a pod on a node
    # The driver and the node of a slice cannot be changed.
    - expression: variables.slice.spec.?nodeName.orValue('') == variables.node && variables.slice.spec.driver in ['gpu.nvidia.com', 'monitor.gpugraft.io']
      messageExpression: "'gpugraft on ' + variables.node + ' may write only the ResourceSlices of gpu.nvidia.com for that node'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-own-status
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["resource.k8s.io"]
        apiVersions: ["*"]
        resources: [resourceclaims/status]
        operations: [UPDATE]
  matchConditions:
    - name: is-gpugraft
      expression: request.userInfo.username == 'system:serviceaccount:gpugraft:gpugraft'
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  validations:
    # Before 1.36, the right to write status.devices is the right to allocate any claim.
    - expression: >-
        object.?status.?allocation == oldObject.?status.?allocation && object.?status.?reservedFor == oldObject.?status.?reservedFor &&
        object.?status.?devices.orValue([]).filter(d, !(d.driver in ['gpu.nvidia.com', 'monitor.gpugraft.io']) || d.pool != variables.node) ==
        oldObject.?status.?devices.orValue([]).filter(d, !(d.driver in ['gpu.nvidia.com', 'monitor.gpugraft.io']) || d.pool != variables.node)
      message: gpugraft may write only the status.devices of its own node's devices
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-own-mps-pod
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [pods]
        operations: [DELETE]
  matchConditions:
    - name: is-gpugraft
      expression: request.userInfo.username == 'system:serviceaccount:gpugraft:gpugraft'
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  validations:
    - expression: oldObject.spec.?nodeName.orValue('-') == variables.node && oldObject.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'gpugraft-mps'
      message: gpugraft may delete only the MPS pod of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-own-labels
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [nodes]
        operations: [UPDATE]
  matchConditions:
    - name: is-gpugraft
      expression: request.userInfo.username == 'system:serviceaccount:gpugraft:gpugraft'
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: labels
      expression: >-
        (object.metadata.?labels.orValue({}).map(key, key) + oldObject.metadata.?labels.orValue({}).map(key, key))
          .filter(key, object.metadata.?labels[?key] != oldObject.metadata.?labels[?key])
    - name: annotations
      expression: >-
        (object.metadata.?annotations.orValue({}).map(key, key) + oldObject.metadata.?annotations.orValue({}).map(key, key))
          .filter(key, object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
  validations:
    - expression: object.metadata.name == variables.node
      message: gpugraft may label only its own node
    - expression: >-
        variables.labels.all(key, key.matches('^nvidia[.]com/((gpu|mig-[a-z0-9.-]+)[.](product|count|memory|replicas|sharing-strategy|multiprocessors|slices[.][a-z]+|engines[.][a-z]+)|gpu[.](clique|compute[.][a-z]+|family|machine|mode)|cuda[.](driver|runtime)(-version)?[.][a-z]+|mig[.](capable|strategy)|mps[.]capable|gfd[.]timestamp)$')) &&
        variables.annotations.all(key, key == 'gpugraft.io/labels') && object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      message: gpugraft may change only the labels of GPU Feature Discovery on a Node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-config
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpugraft-config
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-own-slices
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpugraft-own-slices
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-own-status
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpugraft-own-status
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-own-mps-pod
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpugraft-own-mps-pod
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-own-labels
  labels:
    app.kubernetes.io/name: gpugraft
    app.kubernetes.io/instance: "gpugraft"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpugraft-own-labels
  validationActions: [Deny]
