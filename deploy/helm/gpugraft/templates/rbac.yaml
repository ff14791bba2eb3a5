apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpugraft
  namespace: {{ include "gpugraft.namespace" . | quote }}
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpugraft
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
{{- $dra := include "gpugraft.hasDRA" . }}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    {{- /* Device-plugin mode clears away the slices of DRA mode, and sees its last claims out. */}}
    verbs: {{ if or $dra (include "gpugraft.hasDomains" .) }}[list, watch, create, update, delete]{{ else }}[list, delete]{{ end }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  {{- if and $dra (dig "claimStatus" "enabled" true .Values.AsMap) }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [update]
  # From 1.36 this is needed too, and holds only for the claims of the pod's own node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    verbs: [associated-node:update]
    resourceNames: [{{ .Values.driverName | quote }}, monitor.gpugraft.io]
  {{- end }}
  # Only the Pod says which container uses which claim.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # The Node owns its slices, and tells of the kubelet and of device plugins.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch{{ if include "gpugraft.labelsNodes" . }}, patch{{ end }}]
  {{- if include "gpugraft.resetsGPUs" . }}
  # The condition GPURebootRequired.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpugraft
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpugraft
subjects:
  - kind: ServiceAccount
    name: gpugraft
    namespace: {{ include "gpugraft.namespace" . | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpugraft
  namespace: {{ include "gpugraft.namespace" . | quote }}
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
rules:
  # Its own tells a first start how many others there are.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get]
  {{- if include "gpugraft.hasDomains" . }}
  # It reads the controller's records, and writes its node's report.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpugraft
  namespace: {{ include "gpugraft.namespace" . | quote }}
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpugraft
subjects:
  - kind: ServiceAccount
    name: gpugraft
    namespace: {{ include "gpugraft.namespace" . | quote }}
