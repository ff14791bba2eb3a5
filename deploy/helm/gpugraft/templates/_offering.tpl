{{- /*
A pool's flags for MIG, shares, usage and health, as a YAML list. It leaves defaults out, so
that a pool can still run an earlier release's image, and copes with the values of
such a release, as under --reuse-values.
*/}}
{{- define "gpugraft.offeringFlags" -}}
{{- $flags := list }}
{{- $mig := .mig | default dict }}
{{- $health := .health | default dict }}
{{- with $mig.profiles }}{{ $flags = append $flags (print "--mig-profiles=" (join "," .)) }}{{ end }}
{{- range $mig.layouts }}{{ $flags = append $flags (print "--mig-layout=" (include "gpugraft.layout" .)) }}{{ end }}
{{- if $mig.switchMode }}{{ $flags = append $flags "--mig-switch-mode" }}{{ end }}
{{- with .shares }}{{ $flags = append $flags (print "--shares=" .) }}{{ end }}
{{- $action := dig "enforcement" "action" "report" . }}
{{- if ne $action "report" }}{{ $flags = append $flags (print "--enforcement-action=" $action) }}{{ end }}
{{- if dig "monitoring" "dcgmNames" false . }}{{ $flags = append $flags "--dcgm-names" }}{{ end }}
{{- with .excludeGPUs }}{{ $flags = append $flags (print "--exclude-gpus=" (join "," .)) }}{{ end }}
{{- if not (dig "enabled" true $health) }}{{ $flags = append $flags "--health-checks=false" }}{{ end }}
{{- if $health.evict }}{{ $flags = append $flags "--health-evict" }}{{ end }}
{{- if $health.reset }}{{ $flags = append $flags "--health-reset" }}{{ end }}
{{- with $health.ignoredXIDs }}{{ $flags = append $flags (print "--health-ignored-xids=" (join "," .)) }}{{ end }}
{{- $quiet := dig "quietTime" "15m" $health | toString }}
{{- if ne $quiet "15m" }}{{ $flags = append $flags (print "--health-quiet-time=" $quiet) }}{{ end }}
{{- if not (dig "claimStatus" "enabled" true .) }}{{ $flags = append $flags "--claim-status=false" }}{{ end }}
{{- toYaml $flags }}
{{- end }}

{{- /* An entry of mig.layouts, as its flag spells it. */}}
{{- define "gpugraft.layout" -}}
{{- $parts := list }}
{{- range $profile, $count := .partitions }}{{ $parts = append $parts (print $profile ":" (int $count)) }}{{ end }}
{{- print .model "=" (join "," $parts) }}
{{- end }}
