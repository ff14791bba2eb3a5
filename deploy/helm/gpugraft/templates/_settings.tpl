{{- /* The flags for the log and the audit log, which the driver and the standby share. Takes a pool's values. */}}
{{- define "gpugraft.logFlags" -}}
- --audit-max-file-size={{ .audit.maxFileSize }}
- --audit-max-files={{ .audit.maxFiles }}
- --audit-stdout={{ .audit.stdout }}
- --log-format={{ .log.format }}
- --log-level={{ .log.level }}
{{- end }}

{{- /* The variables that they share. Takes the same. */}}
{{- define "gpugraft.nodeEnv" -}}
# These are variables, so that status, doctor and audit have them too.
- {name: GPUGRAFT_HOST_ROOT, value: /host}
- {name: GPUGRAFT_DRIVER_NAME, value: {{ quote .driverName }}}
- {name: GPUGRAFT_KUBELET_DIR, value: {{ quote .node.kubeletDir }}}
- {name: GPUGRAFT_STATE_DIR, value: {{ quote .node.stateDir }}}
- {name: GPUGRAFT_NRI_SOCKET, value: {{ quote .node.nriSocket }}}
- {name: GPUGRAFT_CRI_SOCKET, value: {{ quote (.node.criSocket | default "") }}}
- {name: GPUGRAFT_AUDIT_LOG, value: {{ print (clean .node.auditDir) "/audit.jsonl" | quote }}}
- {name: GPUGRAFT_STANDBY, value: {{ dig "standby" "enabled" true . | quote }}}
- name: GPUGRAFT_NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
# Keeps a container toolkit that is still installed out of this container.
- name: NVIDIA_VISIBLE_DEVICES
  value: void
{{- end }}
