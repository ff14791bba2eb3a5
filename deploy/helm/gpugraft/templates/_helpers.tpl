{{- define "gpugraft.selector" -}}
app.kubernetes.io/name: gpugraft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpugraft.labels" -}}
{{ include "gpugraft.selector" . }}
{{- $common := .Values.commonLabels | default dict }}
{{- if not (hasKey $common "app.kubernetes.io/version") }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}
{{- if not (hasKey $common "app.kubernetes.io/managed-by") }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
{{- with $common }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- /* The labels that the values add to a pool's pods, as YAML. Takes its values. */}}
{{- define "gpugraft.podLabels" -}}
{{ with mergeOverwrite dict (.commonLabels | default dict) (.podLabels | default dict) }}{{ toYaml . }}{{ end }}
{{- end }}

{{- /* A pool's image. Takes (list $ VALUES). */}}
{{- define "gpugraft.image" -}}
{{- $image := (last .).image }}
{{- $name := $image.repository }}
{{- with ((first .).Values.global).imageRegistry }}
  {{- /* As for Docker, the first part is a registry if it looks like a host. */}}
  {{- $name = print (trimSuffix "/" .) "/" (regexReplaceAll `^(localhost|[^/]*[.:][^/]*)/` $name "") }}
{{- end }}
{{- with $image.tag | default (empty $image.digest | ternary (first .).Chart.AppVersion "") }}{{ $name = print $name ":" . }}{{ end }}
{{- with $image.digest }}{{ $name = print $name "@" . }}{{ end }}
{{- quote $name }}
{{- end }}

{{- /* A pool's updateStrategy, as YAML. Takes its values. By default the new pod connects to the runtime before the old one leaves. */}}
{{- define "gpugraft.updateStrategy" -}}
{{- $strategy := .updateStrategy | default dict }}
{{- $rolling := $strategy.rollingUpdate | default dict }}
{{- $unavailable := $rolling.maxUnavailable | default 0 -}}
type: {{ $strategy.type | default "RollingUpdate" }}
{{- if ne (toString $strategy.type) "OnDelete" }}
rollingUpdate:
  maxSurge: {{ dig "maxSurge" (has (toString $unavailable) (list "0" "0%") | ternary "10%" 0) $rolling }}
  maxUnavailable: {{ $unavailable }}
{{- end }}
{{- end }}

{{- /* Not empty if the cluster has at least the given version. Takes (list $ "1.34"). */}}
{{- define "gpugraft.since" -}}
{{ if semverCompare (printf ">=%s.0-0" (last .)) (first .).Capabilities.KubeVersion.Version }}yes{{ end }}
{{- end }}

{{- /* A privileged pod stays out of default, unless it runs there already. */}}
{{- define "gpugraft.namespace" -}}
{{- $fresh := and (eq .Release.Namespace "default") (not (lookup "v1" "ServiceAccount" "default" "gpugraft")) }}
{{- (.Values.namespace).name | default (ternary "gpugraft" .Release.Namespace $fresh) }}
{{- end }}

{{- /* Not empty if an object is absent, or this release's. Takes (list $ APIVERSION KIND NAME). */}}
{{- define "gpugraft.mayOwn" -}}
{{- $release := (first .).Release }}
{{- $found := lookup (index . 1) (index . 2) "" (index . 3) }}
{{- $owner := dig "metadata" "annotations" dict $found }}
{{- if or (not $found) (and (eq (get $owner "meta.helm.sh/release-name") $release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $release.Namespace)) }}yes{{ end }}
{{- end }}

{{- /*
The DRA API to write. With no cluster to ask, Helm claims to serve them all, so
the version counts too. Before 1.34 the kubelet and the scheduler need v1beta1.
*/}}
{{- define "gpugraft.resourceAPI" -}}
{{- if not (include "gpugraft.since" (list . "1.32")) }}
{{- fail (printf "gpugraft needs Kubernetes 1.32 or later, and this cluster has %s. Upgrade it; before 1.34, also switch on the feature gate DynamicResourceAllocation and the API resource.k8s.io/v1beta1. Or set mode=device-plugin, which runs from 1.30." .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $served := list }}
{{- range include "gpugraft.since" (list . "1.34") | empty | ternary (list "v1beta1" "v1beta2") (list "v1" "v1beta2" "v1beta1") }}
{{- if $.Capabilities.APIVersions.Has (print "resource.k8s.io/" .) }}{{ $served = append $served . }}{{ end }}
{{- end }}
{{- if not $served }}
{{- fail "This cluster has DRA switched off: it does not serve resource.k8s.io. On Kubernetes 1.32 and 1.33, give the API server --runtime-config=resource.k8s.io/v1beta1=true, and give it, the scheduler, the controller manager and every kubelet --feature-gates=DynamicResourceAllocation=true. From 1.34, remove the setting that switches it off. Or set mode=device-plugin, which needs no DRA." }}
{{- end -}}
resource.k8s.io/{{ first $served }}
{{- end }}

{{- /* Where a pool's pods go. Takes its values. */}}
{{- define "gpugraft.placement" -}}
{{- with .priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
{{- with get $ $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
