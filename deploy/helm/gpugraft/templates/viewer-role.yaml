{{- if dig "viewerRole" "create" true .Values.AsMap }}
# It has no Nodes, since they list the images of all tenants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpugraft-viewer
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, deviceclasses]
    verbs: [get, list]
{{- end }}
