{{- /*
Helm takes the drivers' rights away as it deletes them, so this job removes their labels afterwards.
lookup finds nothing under helm template, whose output goes to tools that would run the job as a part of the install.
*/}}
{{- if and (include "gpugraft.labelsNodes" .) (lookup "v1" "Namespace" "" "kube-system") }}
{{- $values := include "gpugraft.pools" . | fromJsonArray | last }}
{{- $metadata := dict "name" "gpugraft-unlabel" "labels" (include "gpugraft.labels" . | fromYaml)
  "annotations" (dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed") }}
{{- $namespaced := merge (dict "namespace" .Release.Namespace) $metadata }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $namespaced | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpugraft-unlabel
subjects:
  - kind: ServiceAccount
    name: gpugraft-unlabel
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- toYaml $namespaced | nindent 2 }}
spec:
  activeDeadlineSeconds: 240
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "gpugraft.podLabels" $values | default "{}" | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: gpugraft-unlabel
      enableServiceLinks: false
      # The drivers' own selector may match no node any more.
      nodeSelector:
        kubernetes.io/os: linux
      {{- range $key := list "imagePullSecrets" "tolerations" }}
      {{- with get $values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: unlabel
          image: {{ include "gpugraft.image" (list . $values) }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args: [unlabel]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
