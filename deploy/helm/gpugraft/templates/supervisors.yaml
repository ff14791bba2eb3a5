{{- $any := false }}
{{- range $kind := list "mps" "imex" }}
{{- /* A pool may have a name that begins alike, and its driver has the first right to it. */}}
{{- $name := print "gpugraft-" $kind }}
{{- range $.Values.nodePools }}{{ if hasPrefix $kind .name }}{{ $name = print $kind "-gpugraft" }}{{ end }}{{ end }}
{{- range $values := include "gpugraft.pools" $ | fromJsonArray }}
{{- if eq $kind "mps" | ternary (dig "mps" "enabled" true $values) (include "gpugraft.runsIMEX" $) }}
{{- $any = true }}
{{- $selector := dict "app.kubernetes.io/name" (print "gpugraft-" $kind) "app.kubernetes.io/instance" $.Release.Name }}
{{- with $values.name }}{{ $_ := set $selector "gpugraft.io/pool" . }}{{ end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}{{ with $values.name }}-{{ . }}{{ end }}
  namespace: {{ include "gpugraft.namespace" $ | quote }}
  labels: {{- mergeOverwrite (include "gpugraft.labels" $ | fromYaml) $selector | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  # Jobs die with their daemon, so the driver replaces this pod when it has none.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels: {{- merge dict $selector (include "gpugraft.podLabels" $values | fromYaml) | toYaml | nindent 8 }}
      annotations:
        gpugraft.io/{{ $kind }}-revision: {{ include "gpugraft.supervisorRevision" (list $ $values $kind) }}
        {{- with ($.Values.openshift).scc }}
        openshift.io/required-scc: {{ . | quote }}
        {{- end }}
    spec: {{- include (printf "gpugraft.%sPod" $kind) (list $ $values) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
{{- if $any }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpugraft-mps
  namespace: {{ include "gpugraft.namespace" . | quote }}
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpugraft-mps
  namespace: {{ include "gpugraft.namespace" . | quote }}
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpugraft-mps
subjects:
  - kind: ServiceAccount
    name: gpugraft
    namespace: {{ include "gpugraft.namespace" . | quote }}
{{- end }}
