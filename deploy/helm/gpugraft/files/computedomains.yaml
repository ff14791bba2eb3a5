# NVIDIA's ComputeDomain, with the same fields, and with status.conditions beside them.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: computedomains.resource.nvidia.com
  annotations:
    # Deleting the definition would delete every user's domain.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: resource.nvidia.com
  scope: Namespaced
  names: {kind: ComputeDomain, listKind: ComputeDomainList, plural: computedomains, singular: computedomain}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.status}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A set of pods that may share GPU memory over NVLink, also across nodes.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: the spec of a ComputeDomain cannot be changed}
                - {rule: has(self.channel) != has(self.channels), message: set exactly one of channel and channels}
              properties:
                numNodes:
                  description: How many nodes it needs for the status Ready. No pod waits for that.
                  type: integer
                  minimum: 0
                  default: 0
                channel:
                  description: The one IMEX channel that its pods share.
                  type: object
                  required: [resourceClaimTemplate]
                  properties:
                    resourceClaimTemplate: &template
                      description: The template to create in this namespace, whose claims get the channel.
                      type: object
                      required: [name]
                      properties:
                        name: {type: string}
                    allocationMode:
                      description: All gives every channel of the node, and needs the administrator's consent.
                      type: string
                      enum: [Single, All]
                      default: Single
                channels:
                  description: Several channels, each with a template of its own.
                  type: array
                  minItems: 1
                  maxItems: 32
                  items:
                    type: object
                    required: [resourceClaimTemplate]
                    properties:
                      resourceClaimTemplate: *template
            status:
              type: object
              required: [status]
              properties:
                status: &readiness {type: string, enum: [Ready, NotReady], default: NotReady}
                nodes:
                  description: Those on which a claim of the domain is allocated.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, ipAddress, cliqueID]
                    properties:
                      name: {type: string}
                      ipAddress: {type: string}
                      cliqueID: {type: string}
                      index: {type: integer}
                      status: *readiness
                conditions:
                  description: The condition Ready says why a domain is not.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
