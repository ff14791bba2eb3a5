{{- /* The spec of a pool's MPS pods. Takes (list $ VALUES). */}}
{{- define "gpugraft.mpsPod" -}}
{{- $values := last . -}}
# The account is for OpenShift's SCC. The pod has no token.
serviceAccountName: gpugraft
automountServiceAccountToken: false
# A daemon tells its clients apart by their process IDs.
hostPID: true
enableServiceLinks: false
terminationGracePeriodSeconds: 10
{{- include "gpugraft.placement" $values | trim | nindent 0 }}
containers:
  - name: mps
    image: {{ include "gpugraft.image" . }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    args: [mps, --log-format={{ $values.log.format }}]
    env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
    resources: {{- dig "mps" "resources" dict $values | toYaml | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      # It opens any GPU, and mounts a tmpfs for each daemon.
      privileged: true
      readOnlyRootFilesystem: true
    volumeMounts:
      - {name: state, mountPath: {{ $values.node.stateDir }}, readOnly: true}
      - {name: run, mountPath: /run/gpugraft, mountPropagation: Bidirectional}
volumes:
  - name: state
    hostPath: {path: {{ $values.node.stateDir }}, type: DirectoryOrCreate}
  - name: run
    hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
{{- end }}

{{- /* The same for its IMEX pods. */}}
{{- define "gpugraft.imexPod" -}}
{{- $values := last . -}}
# The account is for OpenShift's SCC. The pod has no token.
serviceAccountName: gpugraft
automountServiceAccountToken: false
# Peers know a daemon by its node's address, which outlasts any pod.
hostNetwork: true
enableServiceLinks: false
terminationGracePeriodSeconds: 10
{{- include "gpugraft.placement" $values | trim | nindent 0 }}
containers:
  - name: imex
    image: {{ include "gpugraft.image" . }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    args: [imex, --log-format={{ $values.log.format }}]
    env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
    resources: {{- dig "computeDomains" "resources" dict $values | toYaml | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      # It opens every GPU, and the capability fabric-imex-mgmt.
      privileged: true
      readOnlyRootFilesystem: true
    volumeMounts:
      - {name: state, mountPath: {{ $values.node.stateDir }}, readOnly: true}
      - {name: run, mountPath: /run/gpugraft}
      # After a crash, the next daemon reads there who had imported from the last.
      - {name: recovery, mountPath: /var/run/nvidia-imex}
volumes:
  - name: state
    hostPath: {path: {{ $values.node.stateDir }}, type: DirectoryOrCreate}
  - name: run
    hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
  - name: recovery
    hostPath: {path: /run/nvidia-imex, type: DirectoryOrCreate}
{{- end }}

{{- /* Changes with the template of one of those pods. Takes (list $ VALUES KIND), where KIND is mps or imex. */}}
{{- define "gpugraft.supervisorRevision" -}}
{{- $values := index . 1 -}}
{{ print (include (printf "gpugraft.%sPod" (last .)) (initial .)) ($values.openshift).scc (include "gpugraft.podLabels" $values) | sha256sum | trunc 16 | quote }}
{{- end }}
