{{- if include "gpugraft.hasDomains" . }}
{{- $api := include "gpugraft.resourceAPI" . }}
{{- /* NVIDIA's definition outlasts its chart, and serves as it is. */}}
{{- if include "gpugraft.mayOwn" (list . "apiextensions.k8s.io/v1" "CustomResourceDefinition" "computedomains.resource.nvidia.com") }}
{{- $definition := .Files.Get "files/computedomains.yaml" | fromYaml }}
{{- $_ := set $definition.metadata "labels" (include "gpugraft.labels" . | fromYaml) }}
---
{{ toYaml $definition }}
{{- end }}
{{- /* The controller knows by their labels that NVIDIA's chart has let go of them. */}}
{{- range list "compute-domain-default-channel.nvidia.com" "compute-domain-channel.nvidia.com" }}
{{- if include "gpugraft.mayOwn" (list $ $api "DeviceClass" .) }}
---
apiVersion: {{ $api }}
kind: DeviceClass
metadata:
  name: {{ . }}
  labels: {{- include "gpugraft.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'compute-domain.nvidia.com' && device.attributes['compute-domain.nvidia.com'].type == 'channel'
{{- end }}
{{- end }}
{{- end }}
