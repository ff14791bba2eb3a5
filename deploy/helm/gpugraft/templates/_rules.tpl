{{- /* A duration in Go's form, as seconds. Empty if it is none. */}}
{{- define "gpugraft.seconds" -}}
{{- $part := `([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h)` }}
{{- if regexMatch (printf `^[-+]?(0|(%s)+)$` $part) . }}
  {{- $units := dict "ns" 1e-9 "us" 1e-6 "µs" 1e-6 "μs" 1e-6 "ms" 1e-3 "s" 1 "m" 60 "h" 3600 }}
  {{- $sum := 0.0 }}
  {{- range regexFindAll $part . -1 }}{{ $sum = addf $sum (mulf (regexReplaceAll $part . "$1") (get $units (regexReplaceAll $part . "$2"))) }}{{ end }}
  {{- if lt $sum 9223372036.0 }}{{ mulf $sum (ternary -1 1 (hasPrefix "-" .)) }}{{ end }}
{{- end }}
{{- end }}

{{- /* A quantity that is not negative, as a number. Empty if it is none. */}}
{{- define "gpugraft.amount" -}}
{{- $form := `^\+?((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2}$)?)([kMGTPE]|[KMGTPE]i|)$` }}
{{- if regexMatch $form . }}
  {{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 }}
  {{- mulf (regexReplaceAll $form . "$1") (get $units (regexReplaceAll $form . "$2")) }}
{{- end }}
{{- end }}

{{- /* What a text must be, in words, or nothing if it is that. Takes (list RULE TEXT). */}}
{{- define "gpugraft.mustBe" -}}
{{- $rule := first . }}
{{- $text := last . }}
{{- $items := ternary list (splitList "," $text) (empty $text) }}
{{- $label := `[a-z0-9]([-a-z0-9]*[a-z0-9])?` }}
{{- $name := printf `%[1]s(\.%[1]s)*` $label }}
{{- $profile := `[1-9]g\.[1-9][0-9]*gb([+-][a-z0-9.]+)?` }}
{{- $seconds := include "gpugraft.seconds" $text }}
{{- $spelling := "lower-case letters, digits and inner dashes" }}

{{- /* The rules that are a form alone: for the whole text, or with `each` for what is between its commas. */}}
{{- $forms := dict
  "text" (dict "form" `(?s).*`)
  "bool" (dict "form" `[01tTfF]|true|True|TRUE|false|False|FALSE` "words" "true or false")
  "path" (dict "form" `/.*` "words" "an absolute path")
  "optionalPath" (dict "form" `(/.*)?` "words" "empty, or an absolute path with no scheme")
  "address" (dict "form" `(.*:[0-9a-z-]*)?` "words" "an address with a port, such as :8080")
  "name" (dict "form" $name "longest" 253 "words" (print "a name of " $spelling ", or several with dots between them"))
  "optionalName" (dict "form" (printf "(%s)?" $name) "longest" 253 "words" (print "a name of " $spelling))
  "driver" (dict "form" $name "longest" 63 "words" "a lower-case DNS name of at most 63 characters, such as gpu.nvidia.com")
  "daemonSet" (dict "form" (printf "(%[1]s/%[1]s)?" $name) "words" "NAMESPACE/NAME")
  "namespace" (dict "form" $label "longest" 63 "words" (print "a name of at most 63 " $spelling))
  "namespaces" (dict "each" true "form" $name "longest" 253 "words" (print "names of namespaces, which have " $spelling))
  "pool" (dict "form" $label "longest" 40 "words" (print "a name of at most 40 " $spelling))
  "resource" (dict "form" (print $name `/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?`) "words" "a resource's name with its domain, such as nvidia.com/gpu")
  "digest" (dict "form" `sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}` "words" "sha256: and 64 hexadecimal digits")
  "registry" (dict "form" `[\w.\[\]:-]+(/[\w.-]+)*/?` "words" "a registry's host with no scheme, such as registry.example.com")
  "pods" (dict "form" `[0-9]+|(100|[0-9]{1,2})%` "words" "a number of nodes, or a percentage such as 10%")
  "wait" (dict "form" `0|([0-9]+y)?([0-9]+w)?([0-9]+d)?([0-9]+h)?([0-9]+m)?([0-9]+s)?([0-9]+ms)?` "words" "a duration in whole units, such as 30s, 10m or 1h30m")
  "migResource" (dict "form" (print `([1-9]c\.)?` $profile) "words" "a MIG profile in lower case, such as 1g.5gb or 1g.10gb+me")
  "profiles" (dict "each" true "form" (printf `(?i)\s*%s\s*` $profile) "words" "MIG profiles, such as 1g.5gb or 1g.10gb+me")
  "extraDevices" (dict "each" true "form" `(?i)\s*(gdrcopy|gds|nvswitch)\s*` "words" "gdrcopy, gds or nvswitch")
  "powerFields" (dict "each" true "form" `(?i)\s*(powerLimitWatts|gpuClockMHz)\s*` "words" "powerLimitWatts or gpuClockMHz")
  "power" (dict "form" `0|[1-9][0-9]{0,4}` "words" "a whole number from 0 to 99999, with no unit")
  "xids" (dict "form" `[0-9]{1,19}(,[0-9]{1,19})*` "words" "numbers of XIDs, such as 74")
  "shares" (dict "form" `|(?i)\s*(memory|\+?0*([2-9]|[1-9][0-9]{1,2}|1000))\s*` "words" `"memory", or a number of shares from 2 to 1000`)
  "gpus" (dict "words" "indexes, UUIDs, device names or PCI addresses of GPUs"
    "form" `(?i)[,\s]*((\d{1,3}|gpu-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|gpu-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7]|([0-9a-f]{1,8}:)?[0-9a-f]{2}:[0-9a-f]{2}(\.0)?)([,\s]+|$))*`)
  "enforcement" (dict "form" `report|stop|none` "words" "report, stop or none")
  "mode" (dict "form" `dra|device-plugin` "words" "dra or device-plugin")
  "migStrategy" (dict "form" `|none|single|mixed` "words" "none, single or mixed")
  "key" (dict "form" `\.?[-\w][-.\w]*` "longest" 253 "words" "a ConfigMap's key, of letters, digits, dashes, underscores and dots")
  "logFormat" (dict "form" `text|json` "words" "text or json")
  "logLevel" (dict "form" `(?i)trace|debug|info|warn|warning|error|fatal|panic` "words" "debug, info, warn or error") }}

{{- with get $forms $rule }}
  {{- $form := . }}
  {{- $good := true }}
  {{- range ternary $items (list $text) (hasKey . "each") }}
    {{- if or (not (regexMatch (printf "^(?:%s)$" $form.form) .)) (and $form.longest (gt (len .) $form.longest)) }}{{ $good = false }}{{ end }}
  {{- end }}
  {{- if not $good }}{{ .words }}{{ end }}
{{- else }}
  {{- if eq $rule "duration" }}
    {{- if or (not $seconds) (lt (float64 $seconds) 0.0) }}0, or a duration with its unit, such as 90s, 15m or 24h{{ end }}
  {{- else if eq $rule "timeout" }}
    {{- if le (float64 $seconds) 0.0 }}a duration above zero with its unit, such as 90s or 2m{{ end }}
  {{- else if eq $rule "interval" }}
    {{- if lt (float64 $seconds) 1.0 }}a duration of at least 1s with its unit, such as 90s or 2m{{ end }}
  {{- else if eq $rule "fileSize" }}
    {{- $bytes := include "gpugraft.amount" $text | float64 }}
    {{- if or (le $bytes 262143.0) (ge $bytes 0x1p63) }}a quantity of at least 256Ki, such as 20Mi or 1Gi{{ end }}
  {{- else if eq $rule "fileCount" }}
    {{- if or (lt (int $text) 2) (gt (int $text) 100) }}a number from 2 to 100{{ end }}
  {{- else if eq $rule "regexp" }}
    {{- /* With an empty alternative it matches anything, unless it does not compile. */}}
    {{- if not (regexMatch (print "|" $text) "") }}a regular expression{{ end }}
  {{- else if eq $rule "layout" }}
    {{- $part := printf `\s*%s\s*:\s*\+?[0-9]{1,9}\s*` $profile }}
    {{- $total := 0 }}
    {{- range regexFindAll `:\s*\+?[0-9]+` (splitList "=" $text | last) -1 }}{{ $total = regexFind "[0-9]+" . | atoi | add $total }}{{ end }}
    {{- if not (regexMatch (printf `(?i)^[^=]*[^-_=\s][^=]*=%[1]s(,%[1]s)*$` $part) $text) }}a model, and MIG profiles with their counts, such as A100 80GB=1g.10gb:2,3g.40gb:1
    {{- else if gt $total 8 }}a layout of at most 8 partitions (this one has {{ $total }} partitions){{ end }}
  {{- else }}
    {{- fail (print "the chart has no rule named " $rule) }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* A line in the form of the schema's complaints, if a text breaks a rule. Takes (list PLACE NAME RULE TEXT). */}}
{{- define "gpugraft.check" -}}
{{- with include "gpugraft.mustBe" (slice . 2) }}
- at '{{ first $ }}': {{ index $ 1 }} must be {{ . }}, not {{ last $ | quote }}
{{- end }}
{{- end }}
