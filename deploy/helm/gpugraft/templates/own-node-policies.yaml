{{- /*
RBAC cannot tell nodes apart, but a pod's token names the node that it runs on.
Each of these policies holds one of the driver's rights to that node.
*/}}
{{- define "gpugraft.ownNodePolicy" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels: {{- include "gpugraft.labels" .root | nindent 4 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .name }}
  labels: {{- include "gpugraft.labels" .root | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: ["*"]
        resources: [{{ .resource }}]
        operations: [{{ .operations }}]
  matchConditions:
    - name: is-gpugraft
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "gpugraft.namespace" .root }}:gpugraft'
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}

{{- if (.Values.slicePolicy).create }}
{{- $domains := include "gpugraft.hasDomains" . }}
{{- $drivers := printf "['%s', 'monitor.gpugraft.io']" .Values.driverName }}
{{- include "gpugraft.ownNodePolicy" (dict "root" . "name" "gpugraft-own-slices" "group" "resource.k8s.io" "resource" "resourceslices" "operations" "CREATE, UPDATE, DELETE") }}
    - name: slice
      expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
    - expression: variables.node != ''
      message: gpugraft may write ResourceSlices only with the token of a pod on a node
    # The driver and the node of a slice cannot be changed.
    - expression: variables.slice.spec.?nodeName.orValue('') == variables.node && variables.slice.spec.driver in {{ $drivers }}{{ if $domains }} + ['compute-domain.nvidia.com']{{ end }}
      messageExpression: "'gpugraft on ' + variables.node + ' may write only the ResourceSlices of {{ .Values.driverName }} for that node'"
{{- if include "gpugraft.hasDRA" . }}
{{- include "gpugraft.ownNodePolicy" (dict "root" . "name" "gpugraft-own-status" "group" "resource.k8s.io" "resource" "resourceclaims/status" "operations" "UPDATE") }}
  validations:
    # Before 1.36, the right to write status.devices is the right to allocate any claim.
    - expression: >-
        object.?status.?allocation == oldObject.?status.?allocation && object.?status.?reservedFor == oldObject.?status.?reservedFor &&
        object.?status.?devices.orValue([]).filter(d, !(d.driver in {{ $drivers }}) || d.pool != variables.node) ==
        oldObject.?status.?devices.orValue([]).filter(d, !(d.driver in {{ $drivers }}) || d.pool != variables.node)
      message: gpugraft may write only the status.devices of its own node's devices
{{- end }}
{{- include "gpugraft.ownNodePolicy" (dict "root" . "name" "gpugraft-own-mps-pod" "group" "" "resource" "pods" "operations" "DELETE") }}
  validations:
    - expression: oldObject.spec.?nodeName.orValue('-') == variables.node && oldObject.metadata.?labels[?'app.kubernetes.io/name'].orValue('') {{ if $domains }}in ['gpugraft-mps', 'gpugraft-imex']{{ else }}== 'gpugraft-mps'{{ end }}
      message: gpugraft may delete only the MPS {{ if $domains }}or IMEX {{ end }}pod of its own node
{{- if $domains }}
{{- include "gpugraft.ownNodePolicy" (dict "root" . "name" "gpugraft-own-report" "group" "" "resource" "configmaps" "operations" "CREATE, UPDATE") }}
  validations:
    - expression: variables.node != '' && object.metadata.name == 'gpugraft-node-' + variables.node
      message: gpugraft may write only the report of its own node
{{- end }}
{{- if include "gpugraft.resetsGPUs" . }}
{{- include "gpugraft.ownNodePolicy" (dict "root" . "name" "gpugraft-own-condition" "group" "" "resource" "nodes/status" "operations" "UPDATE") }}
  validations:
    # A write of the status can change the metadata too.
    - expression: >-
        object.metadata.name == variables.node &&
        {{- range list "labels" "annotations" "finalizers" "ownerReferences" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        [dyn(object.status), dyn(oldObject.status)].all(status, status.all(key, key == 'conditions' || dyn(object.status)[?key] == dyn(oldObject.status)[?key])) &&
        object.status.?conditions.orValue([]).filter(c, c.type != 'GPURebootRequired') == oldObject.status.?conditions.orValue([]).filter(c, c.type != 'GPURebootRequired')
      message: gpugraft may change only the condition GPURebootRequired of its own node
{{- end }}
{{- if include "gpugraft.labelsNodes" . }}
{{- include "gpugraft.ownNodePolicy" (dict "root" . "name" "gpugraft-own-labels" "group" "" "resource" "nodes" "operations" "UPDATE") }}
    {{- range list "labels" "annotations" }}
    - name: {{ . }}
      expression: >-
        (object.metadata.?{{ . }}.orValue({}).map(key, key) + oldObject.metadata.?{{ . }}.orValue({}).map(key, key))
          .filter(key, object.metadata.?{{ . }}[?key] != oldObject.metadata.?{{ . }}[?key])
    {{- end }}
  validations:
    - expression: object.metadata.name == variables.node
      message: gpugraft may label only its own node
    - expression: >-
        variables.labels.all(key, key.matches('^nvidia[.]com/((gpu|mig-[a-z0-9.-]+)[.](product|count|memory|replicas|sharing-strategy|multiprocessors|slices[.][a-z]+|engines[.][a-z]+)|gpu[.](clique|compute[.][a-z]+|family|machine|mode)|cuda[.](driver|runtime)(-version)?[.][a-z]+|mig[.](capable|strategy)|mps[.]capable|gfd[.]timestamp)$')) &&
        variables.annotations.all(key, key == 'gpugraft.io/labels') && object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      message: gpugraft may change only the labels of GPU Feature Discovery on a Node
{{- end }}
{{- end }}
