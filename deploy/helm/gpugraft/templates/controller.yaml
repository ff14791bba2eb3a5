{{- if include "gpugraft.hasDomains" . }}
{{- $namespace := include "gpugraft.namespace" . }}
{{- $values := include "gpugraft.pools" . | fromJsonArray | last }}
{{- $controller := .Values.computeDomains.controller | default dict }}
{{- $selector := dict "app.kubernetes.io/name" "gpugraft-controller" "app.kubernetes.io/instance" .Release.Name }}
{{- $metadata := dict "name" "gpugraft-controller" "labels" (mergeOverwrite (include "gpugraft.labels" . | fromYaml) $selector) }}
{{- $namespaced := merge (dict "namespace" $namespace) $metadata }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $namespaced | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  # It patches a domain itself only to remove NVIDIA's finalizer.
  - apiGroups: [resource.nvidia.com]
    resources: [computedomains]
    verbs: [list, watch, patch]
  - apiGroups: [resource.nvidia.com]
    resources: [computedomains/status]
    verbs: [patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, deviceclasses]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $namespaced | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
{{- range $kind, $of := dict "ClusterRole" $metadata "Role" $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $of | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: gpugraft-controller
subjects:
  - kind: ServiceAccount
    name: gpugraft-controller
    namespace: {{ $namespace | quote }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- toYaml $namespaced | nindent 2 }}
spec:
  replicas: {{ $controller.replicas | default 2 }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge dict $selector (include "gpugraft.podLabels" $values | fromYaml) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: gpugraft-controller
      enableServiceLinks: false
      {{- include "gpugraft.placement" (merge (pick $values "priorityClassName" "imagePullSecrets") (pick $controller "nodeSelector" "tolerations")) | trim | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
      containers:
        - name: controller
          image: {{ include "gpugraft.image" (list . $values) }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - controller
            - --namespace={{ $namespace }}
            - --max-nodes-per-clique={{ .Values.computeDomains.maxNodesPerClique | default 18 }}
            {{- with .Values.computeDomains.allChannelsNamespaces }}
            - --all-channels-namespaces={{ join "," . }}
            {{- end }}
            - --log-format={{ $values.log.format }}
            - --log-level={{ $values.log.level }}
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 3
          resources: {{- $controller.resources | default dict | toYaml | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- /* OpenShift picks the user itself. */}}
            {{- if not (.Values.openshift).scc }}
            runAsUser: 65532
            {{- end }}
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
