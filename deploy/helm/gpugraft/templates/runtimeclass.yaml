{{- if and (.Values.runtimeClass).create (include "gpugraft.mayOwn" (list . "node.k8s.io/v1" "RuntimeClass" "nvidia")) }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
handler: {{ .Values.runtimeClass.handler | default "runc" | quote }}
{{- end }}
