{{- /*
The values of each DaemonSet, as a JSON list: the node pools, and then the rest.

Each stays off the nodes of the pools before it. "Not all of these labels" is one
affinity term for each label, so the terms multiply.
*/}}
{{- define "gpugraft.pools" -}}
{{- $result := list }}
{{- $names := dict }}
{{- $terms := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) (.Values.affinity | default dict) }}
{{- range $index, $pool := append (.Values.nodePools | default list) dict }}
  {{- if hasKey $names (get $pool "name") }}{{ fail (printf "nodePools: the name %s is used twice" $pool.name) }}{{ end }}
  {{- $_ := set $names (get $pool "name") true }}
  {{- range $key, $value := $pool.nodeSelector }}
    {{- $common := $.Values.nodeSelector | default dict }}
    {{- if and (hasKey $common $key) (ne (get $common $key) $value) }}
      {{- fail (printf "nodePools: %s selects %s=%s, but nodeSelector wants %s=%s of every node" $pool.name $key $value $key (get $common $key)) }}
    {{- end }}
  {{- end }}

  {{- $values := mergeOverwrite (omit $.Values.AsMap "nodePools" | deepCopy) (deepCopy $pool) }}
  {{- /* A digest beats a tag, so the common one would undo the pool's choice. */}}
  {{- if and ($pool.image).tag (not $pool.image.digest) }}{{ $_ = unset $values.image "digest" }}{{ end }}
  {{- /* Its forms do not mix. */}}
  {{- with ($pool.devicePlugin).config }}{{ $_ = set $values.devicePlugin "config" . }}{{ end }}
  {{- /* Its two numbers exclude each other. */}}
  {{- with $pool.updateStrategy }}{{ $_ = set $values "updateStrategy" . }}{{ end }}
  {{- range ($.Values.global).imagePullSecrets }}
    {{- $_ = set $values "imagePullSecrets" (append ($values.imagePullSecrets | default list) (kindIs "string" . | ternary (dict "name" .) .) | uniq) }}
  {{- end }}
  {{- if $index }}
    {{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
    {{- $_ = set $values "affinity" (mergeOverwrite ($values.affinity | default dict) (dict "nodeAffinity" $required)) }}
  {{- end }}
  {{- with ($.Values.openshift).scc }}
    {{- $_ = set $values "podAnnotations" (merge ($values.podAnnotations | default dict) (dict "openshift.io/required-scc" .)) }}
  {{- end }}
  {{- $result = append $result $values }}

  {{- $narrower := list }}
  {{- range $term := $terms }}
    {{- range $key, $value := $pool.nodeSelector }}
      {{- $not := dict "key" $key "operator" "NotIn" "values" (list $value) }}
      {{- $narrower = append $narrower (set (deepCopy $term) "matchExpressions" (append ($term.matchExpressions | default list) $not)) }}
    {{- end }}
  {{- end }}
  {{- if gt (len $narrower) 64 }}
    {{- fail (printf "nodePools: keeping other DaemonSets off %s takes %d affinity terms, and the limit is 64; select each pool by one label" $pool.name (len $narrower)) }}
  {{- end }}
  {{- $terms = $narrower }}
{{- end }}
{{- toJson $result }}
{{- end }}
