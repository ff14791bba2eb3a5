{{- /*
A pool's flags for MIG, shares and health, as a YAML list. It leaves defaults out, so
that a pool can still run an earlier release's image, and copes with the values of
such a release, as under --reuse-values.
*/}}
{{- define "gpugraft.offeringFlags" -}}
{{- $flags := list }}
{{- $mig := .mig | default dict }}
{{- $health := .health | default dict }}
{{- with $mig.profiles }}{{ $flags = append $flags (print "--mig-profiles=" (join "," .)) }}{{ end }}
{{- range $mig.layouts }}
  {{- $parts := list }}
  {{- $total := 0 }}
  {{- range $profile, $count := .partitions }}{{ $parts = append $parts (print $profile ":" (int $count)) }}{{ $total = add $total $count }}{{ end }}
  {{- if gt $total 8 }}{{ fail (printf "mig.layouts: the layout for %s has %d partitions, and no GPU holds more than 8" .model $total) }}{{ end }}
  {{- $flags = append $flags (print "--mig-layout=" .model "=" (join "," $parts)) }}
{{- end }}
{{- if $mig.switchMode }}{{ $flags = append $flags "--mig-switch-mode" }}{{ end }}
{{- with .shares }}{{ $flags = append $flags (print "--shares=" .) }}{{ end }}
{{- with .excludeGPUs }}{{ $flags = append $flags (print "--exclude-gpus=" (join "," .)) }}{{ end }}
{{- if not (dig "enabled" true $health) }}{{ $flags = append $flags "--health-checks=false" }}{{ end }}
{{- if $health.evict }}{{ $flags = append $flags "--health-evict" }}{{ end }}
{{- with $health.ignoredXIDs }}{{ $flags = append $flags (print "--health-ignored-xids=" (join "," .)) }}{{ end }}
{{- $quiet := dig "quietTime" "15m" $health | toString }}
{{- if ne $quiet "15m" }}{{ $flags = append $flags (print "--health-quiet-time=" $quiet) }}{{ end }}
{{- if not (dig "claimStatus" "enabled" true .) }}{{ $flags = append $flags "--claim-status=false" }}{{ end }}
{{- toYaml $flags }}
{{- end }}
