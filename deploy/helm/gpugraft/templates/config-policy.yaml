{{- if and (.Values.configPolicy).create (include "gpugraft.hasDRA" .) }}
{{- /* The rules are those of claims/internal/config, whose testdata/verdicts.json holds both to them. */}}
{{- /* Kubernetes 1.32 has no loop with an index, and no way to flatten a list. */}}
# Refuses the config and the requests that the driver would refuse on any hardware.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpugraft-config
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
spec:
  # The driver checks again, so config that is too costly to judge is left to it.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      # Their specs cannot be changed.
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [deviceclasses]
        operations: [CREATE, UPDATE]
  variables:
    - name: path
      expression: >-
        {'ResourceClaim': 'spec.devices.config', 'ResourceClaimTemplate': 'spec.spec.devices.config',
          'DeviceClass': 'spec.config'}[request.kind.kind]
    - name: config
      expression: >-
        (request.kind.kind == 'DeviceClass' ? object.?spec.?config :
          request.kind.kind == 'ResourceClaim' ? object.?spec.?devices.?config : object.?spec.?spec.?devices.?config).orValue([])
    - name: oldConfig
      expression: "request.operation == 'UPDATE' ? oldObject.?spec.?config.orValue([]) : []"

    # Lists of the objects to judge. Each has its path in `at` and its value in `v`.
    - name: blocks
      expression: >-
        {{ until 32 | toJson }}.map(i,
          i < size(variables.config) && variables.config[i].?opaque.?driver.orValue('') == '{{ .Values.driverName }}' &&
            !(variables.config[i] in variables.oldConfig),
          {'at': dyn(variables.path + '[' + string(i) + '].opaque.parameters'), 'v': dyn(variables.config[i].opaque.parameters),
            'apiVersion': dyn(variables.config[i].opaque.parameters.?apiVersion.orValue('')),
            'kind': dyn(variables.config[i].opaque.parameters.?kind.orValue(''))})
    - name: own
      expression: variables.blocks.filter(o, o.apiVersion == 'gpugraft.io/v1alpha1' && o.kind == 'ClaimConfig')
    - name: nvidia
      expression: variables.blocks.filter(o, o.apiVersion == 'resource.nvidia.com/v1beta1' && o.kind in ['GpuConfig', 'MigDeviceConfig'])
    - name: vfio
      expression: variables.blocks.filter(o, o.apiVersion == 'resource.nvidia.com/v1beta1' && o.kind == 'VfioDeviceConfig')
    - name: iommu
      expression: >-
        variables.vfio.map(o, type(o.v.?iommu.orValue(null)) == map, {'at': dyn(o.at + '.iommu'), 'v': dyn(o.v.iommu)})
    - name: sharing
      expression: >-
        variables.nvidia.map(o, type(o.v.?sharing.orValue(null)) == map,
          {'at': dyn(o.at + '.sharing'), 'v': dyn(o.v.sharing), 'kind': dyn(o.kind), 'strategy': dyn(o.v.sharing.?strategy.orValue(''))})
    {{- range $field := list "timeSlicingConfig" "mpsConfig" }}
    - name: {{ $field }}
      expression: >-
        variables.sharing.map(o, type(o.v.?{{ $field }}.orValue(null)) == map,
          {'at': dyn(o.at + '.{{ $field }}'), 'v': dyn(o.v.{{ $field }})})
    {{- end }}
    # Here `v` maps a device, or '' for all of them, to its limit.
    - name: limits
      expression: >-
        variables.mpsConfig.map(o, o.v.?defaultPinnedDeviceMemoryLimit.orValue(null) != null,
          {'at': dyn(o.at + '.defaultPinnedDeviceMemoryLimit'), 'v': dyn({'': o.v.defaultPinnedDeviceMemoryLimit})}) +
        variables.mpsConfig.map(o, type(o.v.?defaultPerDevicePinnedMemoryLimit.orValue(null)) == map,
          {'at': dyn(o.at + '.defaultPerDevicePinnedMemoryLimit'), 'v': dyn(o.v.defaultPerDevicePinnedMemoryLimit)})

    # Lists of messages. A field that is null counts as absent.
    - name: badHeaders
      expression: >-
        variables.blocks.map(o, o.apiVersion != 'gpugraft.io/v1alpha1' && (o.apiVersion != 'resource.nvidia.com/v1beta1' || o.kind == 'ClaimConfig'),
          o.at + '.apiVersion: must be resource.nvidia.com/v1beta1 for a GpuConfig, MigDeviceConfig or VfioDeviceConfig, or gpugraft.io/v1alpha1 for a ClaimConfig') +
        variables.blocks.map(o, o.apiVersion == 'gpugraft.io/v1alpha1' ? o.kind != 'ClaimConfig' : !(o.kind in ['GpuConfig', 'MigDeviceConfig', 'VfioDeviceConfig', 'ClaimConfig']),
          o.at + '.kind: must be GpuConfig, MigDeviceConfig or VfioDeviceConfig in resource.nvidia.com/v1beta1, or ClaimConfig in gpugraft.io/v1alpha1')
    - name: unknownFields
      expression: >-
        {{- range $list, $fields := dict
          "own" (list "apiVersion" "kind" "capabilities" "cudaCompat" "extraDevices" "powerLimitWatts" "gpuClockMHz")
          "nvidia" (list "apiVersion" "kind" "sharing")
          "vfio" (list "apiVersion" "kind" "iommu")
          "iommu" (list "backendPolicy" "enableAPIDevice")
          "sharing" (list "strategy" "timeSlicingConfig" "mpsConfig")
          "timeSlicingConfig" (list "interval")
          "mpsConfig" (list "defaultActiveThreadPercentage" "defaultPinnedDeviceMemoryLimit" "defaultPerDevicePinnedMemoryLimit" "multiUser") }}
        variables.{{ $list }}.map(o, o.v.map(name, !(name in {{ toJson $fields }}),
          o.at + '.' + name + ': unknown field (known here: {{ join ", " $fields }})')).map(found, size(found) > 0, found[0]) +
        {{- end }}
        []
    - name: badTypes
      expression: >-
        {{- range list
          (list "own" "cudaCompat" "bool") (list "nvidia" "sharing" "map") (list "sharing" "timeSlicingConfig" "map") (list "sharing" "mpsConfig" "map")
          (list "mpsConfig" "defaultPerDevicePinnedMemoryLimit" "map") (list "mpsConfig" "multiUser" "bool")
          (list "vfio" "iommu" "map") (list "iommu" "enableAPIDevice" "bool") }}
        {{- $field := index . 1 }}
        variables.{{ first . }}.map(o, o.v.?{{ $field }}.orValue(null) != null && type(o.v.{{ $field }}) != {{ last . }},
          o.at + '.{{ $field }}: must be {{ get (dict "bool" "true or false, without quotes" "map" "an object") (last .) }}') +
        {{- end }}
        {{- range list "powerLimitWatts" "gpuClockMHz" }}
        variables.own.map(o, [o.v.?{{ . }}.orValue(null)].exists(n, n != null && (type(n) != int || n < 1 || n > 99999)),
          o.at + '.{{ . }}: must be a whole number from 1 to 99999, with no quotes and no unit') +
        {{- end }}
        variables.iommu.map(o, o.v.?backendPolicy.orValue(null) != null && !(o.v.backendPolicy in ['', 'LegacyOnly', 'PreferIommuFD']),
          o.at + '.backendPolicy: must be LegacyOnly or PreferIommuFD')
    - name: badSharing
      expression: >-
        variables.sharing.map(o, !(o.strategy in ['TimeSlicing', 'MPS']),
          o.at + '.strategy: must be TimeSlicing or MPS') +
        variables.sharing.map(o, o.v.?timeSlicingConfig.orValue(null) != null && (o.strategy == 'MPS' || o.kind != 'GpuConfig'),
          o.at + '.timeSlicingConfig: goes only with the strategy TimeSlicing in a GpuConfig') +
        variables.sharing.map(o, o.v.?mpsConfig.orValue(null) != null && o.strategy == 'TimeSlicing',
          o.at + '.mpsConfig: goes only with the strategy MPS') +
        variables.timeSlicingConfig.map(o, o.v.?interval.orValue(null) != null && !(o.v.interval in ['Default', 'Short', 'Medium', 'Long']),
          o.at + '.interval: must be Default, Short, Medium or Long') +
        variables.mpsConfig.map(o, [o.v.?defaultActiveThreadPercentage.orValue(null)].exists(n, n != null && (type(n) != int || n < 0 || n > 100)),
          o.at + '.defaultActiveThreadPercentage: must be a whole number from 0 to 100, without quotes')
    # The pattern and the length keep absurd exponents away from the quantity parser.
    - name: badLimits
      expression: >-
        variables.limits.map(o, o.v.map(device,
          ![o.v[device]].all(limit,
            (type(limit) == int || type(limit) == double ||
              type(limit) == string && size(limit.trim()) <= 24 && limit.matches('^ *[-+.0-9]+([eE][-+0-9i]{0,3}|[numkKMGTP]i?)? *$')) &&
            [string(limit).trim()].all(text, isQuantity(text) && !quantity(text).isLessThan(quantity('1Mi')))),
          o.at + (device == '' ? '' : '[' + device + ']') + ': must be a quantity of at least 1Mi, such as 10Gi')).map(found, size(found) > 0, found[0])
    # U+0130 is the one letter outside ASCII that the driver lowers into one of these names.
    - name: badNames
      expression: >-
        {{- range $field, $names := dict
          "capabilities" (list "compute" "utility" "video" "graphics" "display" "ngx" "all")
          "extraDevices" (list "gdrcopy" "gds" "nvswitch") }}
        variables.own.map(o, o.v.?{{ $field }}.orValue(null) != null && (type(o.v.{{ $field }}) != list ||
            !o.v.{{ $field }}.all(name, type(name) == string && name.trim().replace('\u0130', 'i').lowerAscii() in {{ toJson $names }})),
          o.at + '.{{ $field }}: must be a list with any of {{ join ", " $names }}') +
        {{- end }}
        []
    # No driver would ever read these. Forks of NVIDIA's driver have its kinds too, so for those the name must be a near miss.
    - name: badDrivers
      expression: >-
        {{ until 32 | toJson }}.map(i,
          i < size(variables.config) && has(variables.config[i].opaque) && [variables.config[i].opaque].exists(o,
            o.driver != '{{ .Values.driverName }}' && (
              o.driver.lowerAscii().contains('gpugraft') ||
              o.parameters.?apiVersion.orValue('') == 'gpugraft.io/v1alpha1' ||
              o.parameters.?apiVersion.orValue('') == 'resource.nvidia.com/v1beta1' && o.parameters.?kind.orValue('') in ['GpuConfig', 'MigDeviceConfig'] &&
                !(o.driver in ['gpu.nvidia.com', 'compute-domain.nvidia.com']) &&
                (o.driver.lowerAscii() == '{{ .Values.driverName }}' || o.driver.lowerAscii().matches('nvidia|^(gpu|mig)([.-]|$)')))) &&
            !(variables.config[i] in variables.oldConfig),
          variables.path + '[' + string(i) + '].opaque.driver: must be {{ .Values.driverName }}, the name of the driver; config for ' +
            variables.config[i].opaque.driver + ' would be ignored')

    # It is null in a claim with no request.
    - name: written
      expression: "(request.kind.kind == 'ResourceClaim' ? object.?spec.?devices.?requests : object.?spec.?spec.?devices.?requests).orValue([])"
    # A list for each request, of itself or its alternatives. Only v1beta1 lacks `exactly`.
    - name: requests
      expression: >-
        (dyn(variables.written) == null ? [] : variables.written).map(r,
          size(r.?firstAvailable.orValue([])) > 0 ?
            r.firstAvailable.map(s, {'at': dyn('request ' + r.name + '/' + s.name), 'v': dyn(s)}) :
            [{'at': dyn('request ' + r.name), 'v': dyn(r.?exactly.orValue(r))}])
    - name: badAmounts
      expression: >-
        variables.requests.map(all, all.map(o, o.v.?capacity.?requests.orValue({}).map(name,
          (name == '{{ .Values.driverName }}/memory' ||
            name == 'memory' && o.v.deviceClassName.matches('^(gpu[.]nvidia[.]com|(.*[.])?mig[.]nvidia[.]com|monitor[.]gpugraft[.]io)$')) &&
          [string(o.v.capacity.requests[name])].exists(text, !text.matches('[eE][-+]?[0-9]{3}') &&
            quantity(text).isGreaterThan(quantity('0')) && quantity(text).isLessThan(quantity('1Mi'))),
          o.at + ': capacity.requests.' + name + ' is ' + string(o.v.capacity.requests[name]) +
            ' bytes, which is less than 1Mi; give it a unit, as in 20000Mi or 20Gi')
        ).filter(found, size(found) > 0)).map(found, size(found) > 0, found[0][0])
    # This class holds whole GPUs too, and no quota on those counts it.
    - name: badMonitors
      expression: >-
        variables.requests.map(all, all.filter(o, o.v.?deviceClassName.orValue('') == 'monitor.gpugraft.io' && !o.v.?adminAccess.orValue(false))
        ).map(found, size(found) > 0, found[0].at +
          ': the class monitor.gpugraft.io is only for adminAccess: true, which firstAvailable cannot have; to use a GPU, ask for the class gpu.nvidia.com')
    - name: problems
      expression: >-
        variables.badDrivers + variables.badHeaders + variables.unknownFields + variables.badTypes + variables.badSharing +
        variables.badLimits + variables.badNames
  validations:
    - expression: size(variables.problems) == 0
      # The API server drops a message that is over 5 KiB or has a line break.
      messageExpression: >-
        [0, 1, 2, 3, 4].map(i, i < size(variables.problems), string(variables.problems[i])).join('; ').replace('\n', ' ')
      message: the config for {{ .Values.driverName }} is not valid
    - expression: size(variables.badAmounts) == 0
      messageExpression: string(variables.badAmounts[0])
      message: capacity.requests.memory must be at least 1Mi
    - expression: size(variables.badMonitors) == 0
      messageExpression: string(variables.badMonitors[0])
      message: the class monitor.gpugraft.io is only for admin access
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpugraft-config
  labels: {{- include "gpugraft.labels" . | nindent 4 }}
spec:
  policyName: gpugraft-config
  validationActions: [Deny]
{{- end }}
