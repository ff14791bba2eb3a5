{{- /* Not empty if a pool is in device-plugin mode. Takes its values. */}}
{{- define "gpugraft.isDevicePlugin" -}}
{{ if eq (.mode | default "") "device-plugin" }}yes{{ end }}
{{- end }}

{{- /* Not empty if any pool is in DRA mode. */}}
{{- define "gpugraft.hasDRA" -}}
{{ range include "gpugraft.pools" . | fromJsonArray }}{{ if not (include "gpugraft.isDevicePlugin" .) }}yes{{ end }}{{ end }}
{{- end }}

{{- /* Not empty if any pool resets its GPUs. */}}
{{- define "gpugraft.resetsGPUs" -}}
{{ range include "gpugraft.pools" . | fromJsonArray }}{{ if (.health).reset }}yes{{ end }}{{ end }}
{{- end }}

{{- /* Not empty if Nodes get labels. An earlier release's values, as under --reuse-values, lack the key. */}}
{{- define "gpugraft.labelsNodes" -}}
{{ if dig "nodeLabels" "enabled" true .Values.AsMap }}yes{{ end }}
{{- end }}

{{- /*
A pool's configs of the device plugin, as JSON: the ConfigMap's name, its files if the chart
is to make it, and the default. It is empty where there are none. Takes the pool's values.
*/}}
{{- define "gpugraft.pluginConfigs" -}}
{{- $result := dict }}
{{- with and (include "gpugraft.isDevicePlugin" .) (.devicePlugin).config }}
  {{- $config := kindIs "string" . | ternary (dict "map" (dict "default" .)) . }}
  {{- with omit $config "name" "map" "default" }}{{ $config = dict "map" (dict "default" .) }}{{ end }}
  {{- $files := dict }}
  {{- range $key, $file := $config.map }}{{ $_ := set $files $key (kindIs "string" $file | ternary $file (toYaml $file)) }}{{ end }}
  {{- if or $config.name $files }}
    {{- $result = dict "name" ($config.name | default (print "gpugraft-device-plugin" (empty $.name | ternary "" (print "-" $.name)))) "files" $files "default" $config.default }}
  {{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{- /* The problems of a pool's mode. Takes (list PLACE VALUES). */}}
{{- define "gpugraft.modeProblems" -}}
{{- $place := first . }}
{{- $values := last . }}
{{- $config := ($values.devicePlugin).config }}
{{- $configs := include "gpugraft.pluginConfigs" $values | fromJson }}
{{- if and (kindIs "map" $config) (lt 1 (list $config.name $config.map (omit $config "name" "map" "default") | compact | len)) }}
- at '{{ $place }}/devicePlugin/config': devicePlugin.config takes only one of a name, a map and the fields of a config file
{{- end }}
{{- range $key, $text := $configs.files }}
  {{- include "gpugraft.check" (list (print $place "/devicePlugin/config/map") "a config's name" "key" $key) }}
  {{- with (fromYaml $text).Error }}
- at '{{ $place }}/devicePlugin/config': the config {{ quote $key }} must be the text of a YAML file, and not its path: {{ . }}
  {{- end }}
{{- end }}
{{- if and $configs.files $configs.default (not (hasKey ($configs.files | default dict) ($configs.default | default ""))) }}
- at '{{ $place }}/devicePlugin/config/default': devicePlugin.config has no config named {{ quote $configs.default }}
{{- end }}
{{- end }}

{{- /* Not empty if compute domains are on. */}}
{{- define "gpugraft.hasDomains" -}}
{{ if (.Values.computeDomains).enabled }}yes{{ end }}
{{- end }}

{{- /* Not empty if gpugraft then runs nvidia-imex. */}}
{{- define "gpugraft.runsIMEX" -}}
{{ if and (include "gpugraft.hasDomains" .) (ne (.Values.computeDomains.imexMode | default "") "hostManaged") }}yes{{ end }}
{{- end }}
