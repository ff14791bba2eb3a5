version: "2"
run:
  build-tags: [e2e, nvidia, grpcnotrace, nri_no_wasm]
linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - gocritic
    - misspell
    - modernize
    - noctx
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam
  settings:
    testifylint:
      disable: [require-error, float-compare]
    depguard:
      # Who may import whom: see docs/architecture.md.
      rules:
        product:
          files: ["!**/hack/**", "!$test"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/hack, desc: the shipped binary has no simulation mode}
            - {pkg: github.com/NVIDIA/nvidia-container-toolkit, desc: the product does without the toolkit}
            - {pkg: tags.cncf.io/container-device-interface, desc: the product does without CDI}
        gpu:
          files: ["${base-path}/gpu/**"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/claims, desc: gpu imports only internal}
            - {pkg: github.com/gpugraft/gpugraft/nri, desc: gpu imports only internal}
            - {pkg: k8s.io, desc: gpu knows nothing of Kubernetes}
            - {pkg: github.com/containerd/nri, desc: gpu knows nothing of NRI}
        claims:
          files: ["${base-path}/claims/**"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/nri, desc: declare an interface for what claims needs of the runtime}
            - {pkg: github.com/containerd/nri, desc: claims knows nothing of NRI}
        nri:
          files: ["${base-path}/nri/**"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/claims, desc: nri is handed a resolver}
            - {pkg: github.com/gpugraft/gpugraft/gpu, desc: nri is handed a resolver}
        internal:
          files: ["${base-path}/internal/**"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/claims, desc: internal is the bottom layer}
            - {pkg: github.com/gpugraft/gpugraft/gpu, desc: internal is the bottom layer}
            - {pkg: github.com/gpugraft/gpugraft/nri, desc: internal is the bottom layer}
        # Within a package, each part imports only those below it. The parts that are not listed are at the bottom.
        claims-leader:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/leader/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/leader, desc: imports point down}]
        claims-member:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{member,controller}/**"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/claims/internal/member, desc: only the facade knows of compute domains' parts}
            - {pkg: github.com/gpugraft/gpugraft/claims/internal/controller, desc: only the facade knows of compute domains' parts}
        claims-dra:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/leader/**", "!**/claims/internal/dra/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/dra, desc: imports point down}]
        claims-upkeep:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/upkeep, desc: imports point down}]
        claims-repair:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep,repair}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/repair, desc: imports point down}]
        claims-resolve:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep,repair,resolve}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/resolve, desc: imports point down}]
        claims-report:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep,repair,resolve,report}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/report, desc: imports point down}]
        claims-nodelabels:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep,repair,resolve,report,nodelabels}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/nodelabels, desc: imports point down}]
        claims-publish:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep,repair,resolve,report,nodelabels,publish}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/publish, desc: imports point down}]
        claims-prepare:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/prepare, desc: imports point down}]
        claims-state:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/state, desc: imports point down}]
        claims-entitle:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state,entitle}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/entitle, desc: imports point down}]
        claims-holders:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state,entitle,holders}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/holders, desc: imports point down}]
        claims-hardware:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state,entitle,holders,hardware}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/hardware, desc: imports point down}]
        claims-events:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state,entitle,holders,hardware,events}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/events, desc: imports point down}]
        claims-node:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state,entitle,holders,hardware,events,node}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/node, desc: imports point down}]
        claims-store:
          files: ["${base-path}/claims/internal/**", "!**/claims/internal/{leader,member,controller,dra,upkeep,repair,resolve,report,nodelabels,publish,prepare,state,entitle,holders,hardware,events,node,store}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/claims/internal/store, desc: imports point down}]
        gpu-feature:
          files: ["${base-path}/gpu/internal/**", "!**/gpu/internal/feature/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/gpu/internal/feature, desc: imports point down}]
        gpu-reconcile:
          files: ["${base-path}/gpu/internal/**", "!**/gpu/internal/{feature,reset,reconcile}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/gpu/internal/reconcile, desc: imports point down}]
        gpu-edits:
          files: ["${base-path}/gpu/internal/**", "!**/gpu/internal/{feature,reset,reconcile,edits}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/gpu/internal/edits, desc: imports point down}]
        gpu-inventory:
          files: ["${base-path}/gpu/internal/**", "!**/gpu/internal/{feature,reset,reconcile,edits,inventory}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/gpu/internal/inventory, desc: imports point down}]
        nri-conn:
          files: ["${base-path}/nri/internal/**", "!**/nri/internal/conn/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/nri/internal/conn, desc: imports point down}]
        nri-preflight:
          files: ["${base-path}/nri/internal/**", "!**/nri/internal/preflight/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/nri/internal/preflight, desc: imports point down}]
        nri-inject:
          files: ["${base-path}/nri/internal/**", "!**/nri/internal/conn/**", "!**/nri/internal/inject/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/nri/internal/inject, desc: imports point down}]
        nri-sweep:
          files: ["${base-path}/nri/internal/**", "!**/nri/internal/{conn,inject,sweep}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/nri/internal/sweep, desc: imports point down}]
        nri-containers:
          files: ["${base-path}/nri/internal/**", "!**/nri/internal/{conn,inject,sweep,cri,containers}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/nri/internal/containers, desc: imports point down}]
        nri-ledger:
          files: ["${base-path}/nri/internal/**", "!**/nri/internal/{conn,inject,sweep,containers,ledger}/**"]
          deny: [{pkg: github.com/gpugraft/gpugraft/nri/internal/ledger, desc: imports point down}]
        helper:
          files: ["${base-path}/cmd/gpugraft-helper/**", "${base-path}/cmd/internal/**"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/claims$, desc: the helper has no types of Kubernetes}
            - {pkg: github.com/gpugraft/gpugraft/nri$, desc: the helper has no types of Kubernetes}
        plugin:
          files: ["${base-path}/cmd/kubectl-gpugraft/**", "!$test"]
          deny:
            - {pkg: github.com/gpugraft/gpugraft/claims, desc: the plugin builds for any system}
            - {pkg: github.com/gpugraft/gpugraft/gpu, desc: the plugin builds for any system}
            - {pkg: github.com/gpugraft/gpugraft/nri, desc: the plugin builds for any system}
            - {pkg: github.com/gpugraft/gpugraft/internal/audit, desc: the plugin builds for any system}
        nvml:
          files: ["!${base-path}/gpu/internal/probe/**", "!${base-path}/hack/hardware/internal/recording/**"]
          deny:
            - {pkg: github.com/NVIDIA/go-nvml, desc: NVML runs only in the child process}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/gpugraft/gpugraft]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
