{{- define "gpugraft.selector" -}}
app.kubernetes.io/name: gpugraft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpugraft.labels" -}}
{{ include "gpugraft.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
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
{{- fail (printf "gpugraft needs Kubernetes 1.32 or later, and this cluster has %s. Upgrade it; before 1.34, also switch on the feature gate DynamicResourceAllocation and the API resource.k8s.io/v1beta1." .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $served := list }}
{{- range include "gpugraft.since" (list . "1.34") | empty | ternary (list "v1beta1" "v1beta2") (list "v1" "v1beta2" "v1beta1") }}
{{- if $.Capabilities.APIVersions.Has (print "resource.k8s.io/" .) }}{{ $served = append $served . }}{{ end }}
{{- end }}
{{- if not $served }}
{{- fail "This cluster has DRA switched off: it does not serve resource.k8s.io. On Kubernetes 1.32 and 1.33, give the API server --runtime-config=resource.k8s.io/v1beta1=true, and give it, the scheduler, the controller manager and every kubelet --feature-gates=DynamicResourceAllocation=true. From 1.34, remove the setting that switches it off." }}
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
