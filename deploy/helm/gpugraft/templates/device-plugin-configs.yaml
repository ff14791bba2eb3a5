{{- range $values := include "gpugraft.pools" . | fromJsonArray }}
{{- $configs := include "gpugraft.pluginConfigs" $values | fromJson }}
{{- with $configs.files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $configs.name | quote }}
  namespace: {{ include "gpugraft.namespace" $ | quote }}
  labels: {{- include "gpugraft.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
