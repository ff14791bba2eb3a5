{{- /* The chart's DeviceClasses, as a JSON list. Each has a name, a test in CEL, and perhaps a limit. */}}
{{- define "gpugraft.classes" -}}
{{- $limits := and .Values.deviceClasses.extendedResourceName (include "gpugraft.since" (list . "1.34")) }}
{{- $a := printf "device.attributes['%s']" .Values.driverName }}
{{- $classes := list
  (dict "name" "gpu.nvidia.com" "test" (print $a ".type == 'gpu'") "limit" (and $limits .Values.deviceClasses.extendedResourceName))
  (dict "name" "mig.nvidia.com" "test" (print $a ".type == 'mig'"))
  (dict "name" "monitor.gpugraft.io" "test" (printf "(%[1]s.type == 'monitor' || %[1]s.type == 'gpu' && !('partitionable' in %[1]s) && !('hasMonitor' in %[1]s)) || device.driver == 'monitor.gpugraft.io'" $a)) }}
{{- $vfio := false }}
{{- range include "gpugraft.pools" . | fromJsonArray }}{{ if (.vfio).enabled }}{{ $vfio = true }}{{ end }}{{ end }}
{{- if $vfio }}
{{- $classes = append $classes (dict "name" "vfio.gpu.nvidia.com" "test" (print $a ".type == 'vfio'")) }}
{{- end }}
{{- $shares := false }}
{{- range include "gpugraft.pools" . | fromJsonArray }}{{ if and .shares (not (include "gpugraft.isDevicePlugin" .)) }}{{ $shares = true }}{{ end }}{{ end }}
{{- if and $limits $shares (include "gpugraft.since" (list . "1.36")) }}
{{- $classes = append $classes (dict "name" "shared.gpu.nvidia.com" "test" (print $a ".type == 'gpu' && device.allowMultipleAllocations") "limit" (print .Values.deviceClasses.extendedResourceName ".shared")) }}
{{- end }}
{{- if $limits }}
{{- range .Values.deviceClasses.migResources | default list | uniq }}
{{- /* The device plugin spells 1g.10gb+me as nvidia.com/mig-1g.10gb.me. */}}
{{- $spelled := replace "+" "." . }}
{{- $test := printf "%[1]s.type == 'mig' && %[1]s.profile == '%[2]s'" $a . }}
{{- $classes = append $classes (dict "name" (print $spelled ".mig.nvidia.com") "test" $test "limit" (print "nvidia.com/mig-" $spelled)) }}
{{- end }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{- if include "gpugraft.hasDRA" . }}
{{- $api := include "gpugraft.resourceAPI" . }}
{{- range include "gpugraft.classes" . | fromJsonArray }}
{{- if and $.Values.deviceClasses.create (include "gpugraft.mayOwn" (list $ $api "DeviceClass" .name)) }}
---
apiVersion: {{ $api }}
kind: DeviceClass
metadata:
  name: {{ .name }}
  labels: {{- include "gpugraft.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == '{{ $.Values.driverName }}' && {{ .test }}
  {{- if .limit }}
  extendedResourceName: {{ .limit }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
