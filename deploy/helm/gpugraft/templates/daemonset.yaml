{{- range $values := include "gpugraft.pools" . | fromJsonArray }}
{{- $node := $values.node }}
{{- $name := "gpugraft" }}
{{- with $values.name }}{{ $name = print "gpugraft-" . }}{{ end }}
{{- $devicePlugin := include "gpugraft.isDevicePlugin" $values }}
{{- $configs := include "gpugraft.pluginConfigs" $values | fromJson }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ include "gpugraft.namespace" $ | quote }}
  labels: {{- include "gpugraft.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpugraft.selector" $ | nindent 6 }}
      {{- with $values.name }}
      gpugraft.io/pool: {{ . | quote }}
      {{- end }}
  updateStrategy: {{- include "gpugraft.updateStrategy" $values | nindent 4 }}
  template:
    metadata:
      labels: {{- mergeOverwrite (include "gpugraft.labels" $ | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 8 }}
        {{- with $values.name }}
        gpugraft.io/pool: {{ . | quote }}
        {{- end }}
      annotations:
        gpugraft.io/wanted-mps-revision: {{ include "gpugraft.supervisorRevision" (list $ $values "mps") }}
        {{- if include "gpugraft.runsIMEX" $ }}
        gpugraft.io/wanted-imex-revision: {{ include "gpugraft.supervisorRevision" (list $ $values "imex") }}
        {{- end }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: gpugraft
      # To kill a container that lacks its GPU before it can exit with 0.
      hostPID: true
      # A Service named gpugraft would otherwise set GPUGRAFT_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      {{- include "gpugraft.placement" $values | trim | nindent 6 }}
      containers:
        - name: gpugraft
          image: {{ include "gpugraft.image" (list $ $values) }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - run
            {{- include "gpugraft.logFlags" $values | nindent 12 }}
            {{- if $devicePlugin }}
            # An image that lacks the mode would ignore the variable.
            - --mode=device-plugin
            {{- with ($values.devicePlugin).migStrategy }}
            - --mig-strategy={{ . }}
            {{- end }}
            {{- end }}
            {{- if $configs }}
            - --device-plugin-configs=/etc/device-plugin
            - {{ print "--device-plugin-default-config=" ($configs.default | default "") | quote }}
            {{- end }}
            {{- with $values.allowedExtraDevices }}
            - --allowed-extra-devices={{ join "," . }}
            {{- end }}
            {{- if ($values.power).allowed }}
            - {{ print "--power-allowed=" (join "," $values.power.allowed) | quote }}
            {{- range $flag, $value := dict "min-watts" "minWatts" "max-watts" "maxWatts" "min-clock-mhz" "minClockMHz" "max-clock-mhz" "maxClockMHz" }}
            {{- with get $values.power $value }}
            - --power-{{ $flag }}={{ . }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if ($values.toolkit).block }}
            - --toolkit-namespaces={{ join "," $values.toolkit.exemptNamespaces }}
            {{- end }}
            {{- range include "gpugraft.offeringFlags" $values | fromYamlArray }}
            - {{ . | quote }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env: {{- include "gpugraft.nodeEnv" $values | nindent 12 }}
            - {name: GPUGRAFT_EXTENDED_RESOURCE_NAME, value: {{ quote ($values.deviceClasses.extendedResourceName | default "") }}}
            - {name: GPUGRAFT_MODE, value: {{ $values.mode | default "dra" }}}
            - {name: GPUGRAFT_NODE_LABELS, value: {{ include "gpugraft.labelsNodes" $ | empty | not | quote }}}
            - {name: GPUGRAFT_DRIVER_ROOT, value: {{ quote ($node.driverRoot | default "") }}}
            - {name: GPUGRAFT_BLOCK_TOOLKIT, value: {{ ($values.toolkit).block | default false | quote }}}
            - {name: GPUGRAFT_DAEMON_SET, value: {{ print (include "gpugraft.namespace" $) "/" $name | quote }}}
            {{- if include "gpugraft.hasDomains" $ }}
            - {name: GPUGRAFT_COMPUTE_DOMAINS_NAMESPACE, value: {{ include "gpugraft.namespace" $ | quote }}}
            {{- if not (include "gpugraft.runsIMEX" $) }}
            - {name: GPUGRAFT_IMEX_HOST_SOCKET, value: {{ $.Values.computeDomains.hostSocket | default "/etc/nvidia-imex/imex_ctrl.sock" | quote }}}
            {{- end }}
            {{- end }}
            {{- if ($values.vfio).enabled }}
            - {name: GPUGRAFT_VFIO, value: "true"}
            - {name: GPUGRAFT_VFIO_REBIND, value: {{ $values.vfio.rebind | default false | quote }}}
            {{- end }}
            - name: GPUGRAFT_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- toYaml $values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # NVML must open every GPU's device node.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # A driver container's files may be mounted after this pod has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: plugin, mountPath: {{ clean $node.kubeletDir }}/plugins/{{ $values.driverName }}}
            - {name: registry, mountPath: {{ clean $node.kubeletDir }}/plugins_registry}
            - {name: state, mountPath: {{ $node.stateDir }}}
            - {name: audit, mountPath: {{ $node.auditDir }}}
            - {name: run, mountPath: /run/gpugraft, mountPropagation: HostToContainer}
            {{- if $devicePlugin }}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            {{- end }}
            {{- if $configs }}
            - {name: configs, mountPath: /etc/device-plugin, readOnly: true}
            {{- end }}
      volumes:
        {{- if $devicePlugin }}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        {{- end }}
        {{- if $configs }}
        - name: configs
          configMap: {name: {{ $configs.name | quote }}}
        {{- end }}
        - name: host
          hostPath: {path: /, type: Directory}
        - name: plugin
          hostPath: {path: {{ clean $node.kubeletDir }}/plugins/{{ $values.driverName }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ clean $node.kubeletDir }}/plugins_registry, type: Directory}
        - name: state
          hostPath: {path: {{ $node.stateDir }}, type: DirectoryOrCreate}
        - name: audit
          hostPath: {path: {{ $node.auditDir }}, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/gpugraft, type: DirectoryOrCreate}
{{- end }}
