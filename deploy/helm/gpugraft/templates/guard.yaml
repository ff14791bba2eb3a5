{{- /*
A policy that gives some containers a mount that no OCI runtime can make, so that each starts only after
gpugraft has removed the mount. It takes root, name, and `asks`, a test of the container c. With `kind` it
runs once for each object of that kind in the pod's namespace, which a pod names in `field`.
*/}}
{{- define "gpugraft.guardPolicy" }}
{{- $classes := list }}
{{- $names := list }}
{{- range include "gpugraft.classes" .root | fromJsonArray }}
{{- $classes = append $classes .name }}
{{- with .limit }}{{ $names = append $names . }}{{ end }}
{{- end }}
{{- if include "gpugraft.hasDomains" .root }}{{ $classes = concat $classes (list "compute-domain-default-channel.nvidia.com" "compute-domain-channel.nvidia.com") }}{{ end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: {{ .name }}
  labels: {{- include "gpugraft.labels" .root | nindent 4 }}
spec:
  {{- /* A policy for all namespaces must not be able to keep every pod out. */}}
  failurePolicy: {{ if .labelled }}Fail{{ else }}Ignore{{ end }}
  # A webhook may add a container or a claim later.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  {{- if .kind }}
  paramKind: {apiVersion: resource.k8s.io/v1, kind: {{ .kind }}}
  matchConditions:
    - name: uses-it
      expression: object.spec.?resourceClaims.orValue([]).exists(e, e.?{{ .field }}.orValue('') == params.metadata.name)
  variables:
    - name: entries
      expression: object.spec.resourceClaims.filter(e, e.?{{ .field }}.orValue('') == params.metadata.name).map(e, e.name)
    # The requests that only gpugraft can meet.
    - name: requests
      expression: >-
        params.{{ .spec }}.?devices.?requests.orValue([]).filter(r,
          (has(r.exactly) ? [r.exactly] : r.firstAvailable).all(way, way.deviceClassName in {{ toJson $classes }})).map(r, r.name)
  {{- else }}
  variables:
    # The resources that ask for a GPU. Each class is one too.
    - name: names
      expression: >-
        {{ concat $names (.root.Values.guard.extraResources | default list) | toJson }} +
        {{ toJson $classes }}.map(class, 'deviceclass.resource.kubernetes.io/' + class)
  {{- end }}
    {{- range $list := list "containers" "initContainers" }}
    # Those that ask for a device and are not guarded yet.
    - name: {{ $list }}
      expression: >-
        object.spec.?{{ $list }}.orValue([]).filter(c,
          ({{ $.asks }}) &&
          !c.?volumeMounts.orValue([]).exists(m, m.mountPath == '/proc/gpu-not-injected')
        ).map(c, c.name)
    {{- end }}
    # An annotation's name has room for 53 characters of a container's. The pod's own choice of plugins stands.
    - name: required
      expression: >-
        object.metadata.?annotations.orValue({}).exists(key, key in ['required-plugins.noderesource.dev', 'required-plugins.noderesource.dev/pod']) ? [] :
        (variables.containers + variables.initContainers).filter(name, size(name) <= 53)
          .map(name, 'required-plugins.noderesource.dev/container.' + name).filter(key, !(key in object.metadata.?annotations.orValue({})))
  mutations:
    # A runtime with NRI's default validator on then creates the container only once gpugraft is connected. Others ignore it.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (size(variables.required) == 0 || has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}]) +
          variables.required.map(key, JSONPatch{op: 'add', path: '/metadata/annotations/' + jsonpatch.escapeKey(key), value: '["gpugraft"]'})
    # An emptyDir would do, but kubectl drain and the autoscaler take that for data.
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          size(variables.containers) + size(variables.initContainers) == 0 ||
            object.spec.?volumes.orValue([]).exists(v, v.name == 'gpugraft-guard') ? Object{} :
          Object{spec: Object.spec{volumes: [
            Object.spec.volumes{name: 'gpugraft-guard', downwardAPI: Object.spec.volumes.downwardAPI{}}]}}
    {{- range $list := list "containers" "initContainers" }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          object.spec.?{{ $list }}.orValue([]).transformList(i, c, c.name in variables.{{ $list }},
            has(c.volumeMounts) ?
              JSONPatch{op: 'add', path: '/spec/{{ $list }}/' + string(i) + '/volumeMounts/-',
                value: {'name': 'gpugraft-guard', 'mountPath': '/proc/gpu-not-injected'}} :
              JSONPatch{op: 'add', path: '/spec/{{ $list }}/' + string(i) + '/volumeMounts',
                value: [{'name': 'gpugraft-guard', 'mountPath': '/proc/gpu-not-injected'}]})
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels: {{- include "gpugraft.labels" .root | nindent 4 }}
spec:
  policyName: {{ .name }}
  {{- if .kind }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
  matchResources:
    namespaceSelector:
      {{- if .labelled }}
      matchLabels:
        gpugraft.io/guard: enabled
      {{- else }}
      matchExpressions:
        - {key: gpugraft.io/guard, operator: NotIn, values: [enabled, disabled]}
      {{- end }}
{{- end }}

{{- if and .Values.guard.create (include "gpugraft.hasDRA" .) (include "gpugraft.since" (list . "1.36")) }}
{{- $limit := "[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts, amounts.exists(name, name in variables.names && quantity(string(amounts[name])).isGreaterThan(quantity('0'))))" }}
{{- $claim := "c.?resources.?claims.orValue([]).exists(use, use.name in variables.entries && variables.requests.exists(request, use.?request.orValue('') in ['', string(request)]))" }}
{{- include "gpugraft.guardPolicy" (dict "root" . "name" "gpugraft-guard" "labelled" true "asks" (print "size(c.?resources.?claims.orValue([])) > 0 || " $limit)) }}
{{- if eq (.Values.guard.scope | default "") "cluster" }}
{{- include "gpugraft.guardPolicy" (dict "root" . "name" "gpugraft-guard-limits" "asks" $limit) }}
{{- include "gpugraft.guardPolicy" (dict "root" . "name" "gpugraft-guard-claims" "asks" $claim "kind" "ResourceClaim" "field" "resourceClaimName" "spec" "spec") }}
{{- include "gpugraft.guardPolicy" (dict "root" . "name" "gpugraft-guard-templates" "asks" $claim "kind" "ResourceClaimTemplate" "field" "resourceClaimTemplateName" "spec" "spec.spec") }}
{{- end }}
{{- end }}
