{{- /* A pool may have a name that begins with standby, and its driver has the first right to it. */}}
{{- $name := "gpugraft-standby" }}
{{- range .Values.nodePools }}{{ if hasPrefix "standby" .name }}{{ $name = "standby-gpugraft" }}{{ end }}{{ end }}
{{- range $values := include "gpugraft.pools" . | fromJsonArray }}
{{- if dig "standby" "enabled" true $values }}
{{- $selector := dict "app.kubernetes.io/name" "gpugraft-standby" "app.kubernetes.io/instance" $.Release.Name }}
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
  # However the driver is replaced, an old standby leaves only once a new one is connected.
  updateStrategy: {{- include "gpugraft.updateStrategy" dict | nindent 4 }}
  template:
    metadata:
      labels: {{- merge dict $selector (include "gpugraft.podLabels" $values | fromYaml) | toYaml | nindent 8 }}
      {{- with ($.Values.openshift).scc }}
      annotations:
        openshift.io/required-scc: {{ . | quote }}
      {{- end }}
    spec:
      # The account is for OpenShift's SCC. The pod has no token.
      serviceAccountName: gpugraft
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- include "gpugraft.placement" $values | trim | nindent 6 }}
      containers:
        - name: standby
          image: {{ include "gpugraft.image" (list $ $values) }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - standby
            {{- include "gpugraft.logFlags" $values | nindent 12 }}
            {{- range $values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env: {{- include "gpugraft.nodeEnv" $values | nindent 12 }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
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
          resources: {{- dig "standby" "resources" dict $values | toYaml | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # It reaches the runtime's sockets under any SELinux policy, and makes device nodes on the host.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: {{ $values.node.stateDir }}}
            - {name: audit, mountPath: {{ $values.node.auditDir }}}
            - {name: run, mountPath: /run/gpugraft, mountPropagation: HostToContainer}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          hostPath: {path: {{ $values.node.stateDir }}, type: DirectoryOrCreate}
        - name: audit
          hostPath: {path: {{ $values.node.auditDir }}, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
{{- end }}
{{- end }}
