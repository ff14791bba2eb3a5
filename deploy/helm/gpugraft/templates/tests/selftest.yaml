{{- /* lookup finds nothing under helm template, whose output goes to tools that would run the test as a part of the install. */}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $values := include "gpugraft.pools" . | fromJsonArray | last }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{- $limit := include "gpugraft.isDevicePlugin" $values }}
{{- if not $limit }}
{{- $api := include "gpugraft.resourceAPI" . }}
apiVersion: {{ $api }}
kind: ResourceClaimTemplate
metadata:
  name: gpugraft-selftest
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded") $hook | toYaml | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          {{- if hasSuffix "/v1beta1" $api }}
          deviceClassName: gpu.nvidia.com
          {{- else }}
          exactly: {deviceClassName: gpu.nvidia.com}
          {{- end }}
{{- end }}
---
# It lacks the chart's labels, or the DaemonSet would adopt it.
apiVersion: v1
kind: Pod
metadata:
  name: gpugraft-selftest
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpugraft.podLabels" $values | default "{}" | nindent 4 }}
  annotations: {{- toYaml $hook | nindent 4 }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- with $values.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" }}
  {{- with get $.Values $key }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- if not $limit }}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: gpugraft-selftest}
  {{- end }}
  containers:
    - name: selftest
      image: {{ include "gpugraft.image" (list . $values) }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [selftest, --expect-gpus=1]
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{ if $limit }}limits: {nvidia.com/gpu: 1}{{ else }}claims: [{name: gpu}]{{ end }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
{{- end }}
