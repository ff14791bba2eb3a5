{{- $monitoring := .Values.monitoring | default dict }}
{{- $namespace := include "gpugraft.namespace" . }}
{{- $labels := merge (include "gpugraft.selector" . | fromYaml) ($monitoring.labels | default dict) (include "gpugraft.labels" . | fromYaml) }}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- if include "gpugraft.hasDomains" . }}{{ $_ := set $file "groups" (concat $file.groups (.Files.Get "files/domain-alerts.yaml" | fromYaml).groups) }}{{ end }}
{{- $names := list }}
{{- range $group := $file.groups }}
  {{- $rules := list }}
  {{- range .rules }}
    {{- $names = append $names .alert }}
    {{- $changes := get ($monitoring.alerts | default dict) .alert | default dict }}
    {{- if dig "enabled" true $changes }}{{ $rules = append $rules (mergeOverwrite . (omit $changes "enabled")) }}{{ end }}
  {{- end }}
  {{- $_ := set $group "rules" $rules }}
{{- end }}
{{- range $name, $_ := $monitoring.alerts }}
  {{- if not (has $name $names) }}{{ fail (printf "monitoring.alerts: there is no alert %s; there are %s" $name (join ", " $names)) }}{{ end }}
{{- end }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpugraft
  namespace: {{ $namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpugraft.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # The alerts and the dashboard count on both labels.
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: job, replacement: gpugraft}
{{- $others := list }}
{{- range include "gpugraft.pools" . | fromJsonArray }}{{ if dig "standby" "enabled" true . }}{{ $others = list "gpugraft-standby" }}{{ end }}{{ end }}
{{- if include "gpugraft.hasDomains" . }}{{ $others = append $others "gpugraft-controller" }}{{ end }}
{{- range $others }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ . }}
  namespace: {{ $namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ . }}
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  podMetricsEndpoints:
    - port: http
      # A job of its own keeps it from passing for a driver that is up.
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: job, replacement: {{ . }}}
{{- end }}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpugraft
  namespace: {{ $namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- toYaml $file | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpugraft-dashboard
  namespace: {{ $namespace | quote }}
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  gpugraft.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
