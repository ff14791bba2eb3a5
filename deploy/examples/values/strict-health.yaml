# Pods are evicted from a GPU with a fault, XID 63 is none, and each node's second GPU is left out.
health:
  evict: true
  ignoredXIDs: [63]
excludeGPUs: [1]
