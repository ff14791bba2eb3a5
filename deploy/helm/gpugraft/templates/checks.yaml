{{- /*
This renders nothing. It refuses the values that would keep the driver from starting, all at
once and in words. The schema checks only keys and types, since it would quote a pattern.
*/}}

{{- /* The problems of the values that become flags. Takes (list FLAGS PLACE VALUES), for the top level or one pool. */}}
{{- define "gpugraft.valueProblems" -}}
{{- $values := last . }}
{{- range $flag := first . }}
{{- with $flag.value }}
  {{- $value := $values }}
  {{- range splitList "." . }}{{ $value = index ($value | default dict) . }}{{ end }}
  {{- $place := print (index $ 1) "/" (replace "." "/" .) }}
  {{- if kindIs "slice" $value }}
    {{- range $index, $item := $value }}
      {{- $text := toString $item }}
      {{- if eq $flag.takes "layout" }}{{ $text = include "gpugraft.layout" $item }}{{ end }}
      {{- if $text }}{{ include "gpugraft.check" (list (print $place "/" $index) $flag.value $flag.takes $text) }}
      {{- else }}
- at '{{ $place }}/{{ $index }}': {{ $flag.value }} must not have an empty entry
      {{- end }}
    {{- end }}
  {{- else if not (kindIs "invalid" $value) }}
    {{- include "gpugraft.check" (list $place . $flag.takes (toString $value)) }}
    {{- if and (hasPrefix "node." .) (regexMatch `[\s,?{}\[\]]` $value) }}
- at '{{ $place }}': {{ . }} must have no space, comma, question mark, bracket or brace, as {{ quote $value }} has
    {{- else if and (eq $flag.takes "path") (eq (clean $value) "/") }}
- at '{{ $place }}': {{ . }} must not be the node's root
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The problems of extraArgs. Takes (list FLAGS PLACE ARGS OWN). Only the chart's own image is known to have no other flags. */}}
{{- define "gpugraft.argumentProblems" -}}
{{- $flags := first . }}
{{- $args := index . 2 }}
{{- $taken := -1 }}
{{- range $index, $arg := $args }}
{{- if ne $index $taken }}
  {{- $place := print (index $ 1) "/extraArgs/" $index }}
  {{- $parts := splitn "=" 2 $arg }}
  {{- $flag := and (hasPrefix "--" $arg) (get $flags (trimPrefix "--" $parts._0)) }}
  {{- if not $flag }}
    {{- if last $ }}
- at '{{ $place }}': gpugraft run has no flag {{ quote $parts._0 }}; write each of extraArgs as --NAME=VALUE
    {{- end }}
  {{- else if contains "$(" $arg }}{{/* The kubelet fills that in. */}}
  {{- else if contains "=" $arg }}
    {{- include "gpugraft.check" (list $place $parts._0 $flag.takes $parts._1) }}
  {{- else if ne $flag.takes "bool" }}
    {{- $taken = add1 $index | int }}
    {{- if eq $taken (len $args) }}
- at '{{ $place }}': {{ $arg }} needs a value
    {{- else if not (contains "$(" (index $args $taken)) }}
      {{- include "gpugraft.check" (list $place $arg $flag.takes (index $args $taken)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The problems of extraEnv. Takes (list FLAGS PLACE VARIABLES). */}}
{{- define "gpugraft.variableProblems" -}}
{{- range $index, $variable := last . }}
  {{- $place := print (index $ 1) "/extraEnv/" $index }}
  {{- $flag := and (hasPrefix "GPUGRAFT_" .name) (get (first $) (trimPrefix "GPUGRAFT_" .name | lower | replace "_" "-")) | default dict }}
  {{- if or $flag.fixed (eq .name "NVIDIA_VISIBLE_DEVICES") }}
- at '{{ $place }}': the chart decides {{ .name }}{{ with $flag.value }}; set the value {{ . }}{{ end }}
  {{- else if and $flag .value (not (contains "$(" .value)) }}
    {{- include "gpugraft.check" (list $place .name $flag.takes .value) }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* The problems of what any chart has. Takes (list PLACE VALUES), for the top level or one pool. */}}
{{- define "gpugraft.podProblems" -}}
{{- $place := first . }}
{{- $values := last . }}
{{- if regexMatch `:[^/]*$` (($values.image).repository | default "") }}
- at '{{ $place }}/image/repository': image.repository must not end in a tag, as {{ quote $values.image.repository }} does; set image.tag or image.digest
{{- end }}
{{- with ($values.image).digest }}{{ include "gpugraft.check" (list (print $place "/image/digest") "image.digest" "digest" .) }}{{ end }}
{{- range $key := list "commonLabels" "podLabels" }}
  {{- range list "app.kubernetes.io/name" "app.kubernetes.io/instance" "gpugraft.io/pool" }}
    {{- if hasKey (get $values $key | default dict) . }}
- at '{{ $place }}/{{ $key }}': {{ $key }} must not have {{ . }}, by which the DaemonSets find their pods
    {{- end }}
  {{- end }}
{{- end }}
{{- $problems := "" }}
{{- range $key, $amount := ($values.updateStrategy).rollingUpdate }}
  {{- $problems = include "gpugraft.check" (list (print $place "/updateStrategy/rollingUpdate/" $key) $key "pods" (toString $amount)) | print $problems }}
{{- end }}
{{- $problems }}
{{- with and (not $problems) (include "gpugraft.updateStrategy" $values | fromYaml).rollingUpdate }}
  {{- if eq (has (toString .maxSurge) (list "0" "0%")) (has (toString .maxUnavailable) (list "0" "0%")) }}
- at '{{ $place }}/updateStrategy/rollingUpdate': exactly one of maxSurge and maxUnavailable must be above zero
  {{- end }}
{{- end }}
{{- end }}

{{- define "gpugraft.problems" -}}
{{- $flags := .Files.Get "files/flags.yaml" | fromYaml }}
{{- if not (dig "enabled" true .Values.AsMap) }}
- at '/enabled': enabled switches the chart off only as the condition of a dependency, and no parent chart has it as that
{{- end }}
{{- with (.Values.global).imageRegistry }}{{ include "gpugraft.check" (list "/global/imageRegistry" "global.imageRegistry" "registry" .) }}{{ end }}
{{- with (.Values.namespace).name }}{{ include "gpugraft.check" (list "/namespace/name" "namespace.name" "namespace" .) }}{{ end }}
{{- with .Values.deviceClasses.extendedResourceName }}
  {{- include "gpugraft.check" (list "/deviceClasses/extendedResourceName" "deviceClasses.extendedResourceName" "resource" .) }}
{{- end }}
{{- with (.Values.runtimeClass).handler }}{{ include "gpugraft.check" (list "/runtimeClass/handler" "runtimeClass.handler" "namespace" .) }}{{ end }}
{{- if not (or (include "gpugraft.since" (list . "1.30")) (include "gpugraft.hasDRA" .)) }}
- at '/mode': device-plugin mode needs Kubernetes 1.30 or later, and this cluster has {{ .Capabilities.KubeVersion.Version }}
{{- end }}
{{- range $index, $profile := .Values.deviceClasses.migResources }}
  {{- include "gpugraft.check" (list (print "/deviceClasses/migResources/" $index) "deviceClasses.migResources" "migResource" $profile) }}
{{- end }}
{{- range $index, $name := .Values.guard.extraResources }}
  {{- include "gpugraft.check" (list (print "/guard/extraResources/" $index) "guard.extraResources" "resource" $name) }}
{{- end }}
{{- range $index, $name := (.Values.computeDomains).allChannelsNamespaces }}
  {{- include "gpugraft.check" (list (print "/computeDomains/allChannelsNamespaces/" $index) "computeDomains.allChannelsNamespaces" "namespace" $name) }}
{{- end }}
{{- if and (include "gpugraft.hasDomains" .) (not (include "gpugraft.since" (list . "1.32"))) }}
- at '/computeDomains/enabled': compute domains need DRA, and so Kubernetes 1.32 or later, in either mode
{{- end }}
{{- range $name, $changes := (.Values.monitoring).alerts }}
  {{- if hasKey $changes "for" }}{{ include "gpugraft.check" (list (printf "/monitoring/alerts/%s/for" $name) "an alert's wait" "wait" (toString $changes.for)) }}{{ end }}
{{- end }}

{{- /* $own is what was written in one place, and $values what that DaemonSet ends up with. */}}
{{- $written := append (.Values.nodePools | default list) .Values.AsMap }}
{{- range $index, $values := include "gpugraft.pools" . | fromJsonArray }}
  {{- $own := index $written $index }}
  {{- $place := "" }}
  {{- if hasKey $own "name" }}
    {{- $place = print "/nodePools/" $index }}
    {{- include "gpugraft.check" (list (print $place "/name") "a pool's name" "pool" $own.name) }}
  {{- end }}
  {{- include "gpugraft.valueProblems" (list $flags $place $own) }}
  {{- $ownImage := and (not $values.image.digest) (has ($values.image.tag | default "") (list "" $.Chart.AppVersion)) }}
  {{- include "gpugraft.argumentProblems" (list $flags $place ($own.extraArgs | default list) $ownImage) }}
  {{- if ($own.node).kubeletDir }}
    {{- range list "/plugins_registry/gpugraft-XXXXXXXX-reg.sock" (printf "/plugins/%s/gg-XXXXXXXX.sock" $values.driverName) }}
      {{- $socket := print (clean $values.node.kubeletDir) . }}
      {{- if gt (len $socket) 107 }}
- at '{{ $place }}/node/kubeletDir': node.kubeletDir is too long for the socket {{ $socket }}, whose path can have 107 bytes
      {{- end }}
    {{- end }}
  {{- end }}
  {{- include "gpugraft.variableProblems" (list $flags $place ($own.extraEnv | default list)) }}
  {{- include "gpugraft.podProblems" (list $place $own) }}
  {{- include "gpugraft.modeProblems" (list $place $values) }}
  {{- if and ($values.health).reset (not (dig "health" "enabled" true $values)) }}
- at '{{ $place }}/health/reset': health.reset needs health.enabled, which notices the faults
  {{- end }}
  {{- if and ($values.vfio).rebind (not $values.vfio.enabled) }}
- at '{{ $place }}/vfio/rebind': vfio.rebind needs vfio.enabled
  {{- end }}
  {{- if and ($values.vfio).enabled (include "gpugraft.isDevicePlugin" $values) }}
- at '{{ $place }}/vfio/enabled': vfio.enabled needs mode dra
  {{- end }}
  {{- range $unit := list "Watts" "ClockMHz" }}
    {{- $least := get ($values.power | default dict) (print "min" $unit) | int }}
    {{- $most := get ($values.power | default dict) (print "max" $unit) | int }}
    {{- if and $own.power (gt $most 0) (gt $least $most) }}
- at '{{ $place }}/power': power.min{{ $unit }} must not be above power.max{{ $unit }}, as {{ $least }} is above {{ $most }}
    {{- end }}
  {{- end }}
  {{- if and $own.shares (include "gpugraft.isDevicePlugin" $values) (or $place (not (include "gpugraft.hasDRA" $))) }}
- at '{{ $place }}/shares': shares is for DRA mode; in device-plugin mode, set replicas in devicePlugin.config
  {{- end }}
{{- end }}
{{- end }}

{{- with include "gpugraft.problems" . }}{{ fail (print "gpugraft cannot run with these values:" .) }}{{ end }}
