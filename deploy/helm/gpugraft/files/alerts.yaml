# Prometheus rules for gpugraft. They need the labels job="gpugraft" and node on its series.
# Each is by node, since a node has two pods during a rollout.
groups:
  - name: gpugraft
    rules:
      - alert: GpugraftAbsent
        expr: absent(up{job="gpugraft"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus finds no gpugraft pod.
          description: No target has the job gpugraft, so none of its other alerts can fire.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#the-driver-is-down-or-not-ready
      # The driver runs on nodes with no GPU too. The value is 1 for a node that has reported one, and else 0.
      - alert: GpugraftDown
        expr: |
          group by (node) (last_over_time(gpugraft_gpu_healthy[1d])) and max by (node) (up{job="gpugraft"}) == 0
          or max by (node) (up{job="gpugraft"}) == 0
        for: 5m
        labels: {severity: '{{ if $value }}critical{{ else }}warning{{ end }}'}
        annotations:
          summary: gpugraft does not answer.
          description: No gpugraft pod on {{ $labels.node }} can be scraped. While it is down, no new claim is prepared there.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#the-driver-is-down-or-not-ready
      # The two causes that are left out have alerts of their own.
      - alert: GpugraftNotReady
        expr: |
          max by (node) (gpugraft_ready) == 0
          unless max by (node) (gpugraft_nri_connected) == 0
          unless max by (node) (gpugraft_gpus_withheld) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: gpugraft is not ready.
          description: New GPU pods may not start on {{ $labels.node }}. The pod's /readyz gives the reason.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#the-driver-is-down-or-not-ready
      - alert: GpugraftHookDisconnected
        expr: |
          group by (node) (gpugraft_gpu_healthy) and max by (node) (gpugraft_nri_connected) == 0
          or max by (node) (gpugraft_nri_connected) == 0
        for: 5m
        labels: {severity: '{{ if $value }}critical{{ else }}warning{{ end }}'}
        annotations:
          summary: gpugraft is not connected to the container runtime.
          description: On {{ $labels.node }}, new claims are not prepared, and only the standby can give a container its GPU.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#pods-are-stuck-on-the-guard
      # The driver and the standby both report the count, so either tells of the other.
      - alert: GpugraftOneServer
        expr: max by (node) (gpugraft_nri_servers) < 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The driver or the standby is not connected to the container runtime.
          description: One more fault on {{ $labels.node }} lets containers start without their GPU.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#a-node-has-only-one-server
      # These are mostly found at start, before the first scrape, where increase() cannot see them.
      - alert: GpugraftContainersMissed
        expr: |
          sum by (node) (
            increase(gpugraft_missed_containers_total[15m]) > 0
            or gpugraft_missed_containers_total > 0 and time() - process_start_time_seconds{job="gpugraft"} < 900
          )
        labels: {severity: warning}
        annotations:
          summary: Containers ran without their GPU.
          description: Containers on {{ $labels.node }} were created without the GPU that they claim. The audit log's missed records name them.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#containers-ran-without-their-gpu
      # The wait is longer than the window, so that a refusal which the kubelet's retry mends stays quiet.
      - alert: GpugraftContainersRefused
        expr: sum by (node) (increase(gpugraft_refusals_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: gpugraft keeps refusing containers.
          description: Containers on {{ $labels.node }} do not start. Their pods' events and the audit log give the reason.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#containers-are-refused
      - alert: GpugraftPrepareFailing
        expr: sum by (node) (increase(gpugraft_prepare_duration_seconds_count{outcome="error"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Claims keep failing to prepare.
          description: Pods on {{ $labels.node }} wait for their claims. Their events give the reason.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#claims-fail-to-prepare
      - alert: GpugraftHookSlow
        expr: histogram_quantile(0.99, sum by (node, le) (rate(gpugraft_hook_duration_seconds_bucket[10m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: gpugraft is slow to answer the container runtime.
          description: The hook's 99th percentile on {{ $labels.node }} is {{ $value | humanizeDuration }}. Every container waits for it, and the runtime gives up at 2s.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#the-hook-is-slow
      # A quarantine is planned, and counts only together with a fault.
      - alert: GpugraftGPUUnhealthy
        expr: |
          min by (node, UUID, device) (gpugraft_gpu_healthy) == 0
          unless (
            max by (node, UUID, device) (gpugraft_gpu_fault{kind="quarantine"}) == 1
            unless max by (node, UUID, device) (gpugraft_gpu_fault{kind!="quarantine"}) == 1
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A GPU is unhealthy.
          description: The GPU {{ $labels.device }} ({{ $labels.UUID }}) on {{ $labels.node }} is unhealthy. gpugraft_gpu_fault gives the kind of fault.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#a-gpu-is-unhealthy
      - alert: GpugraftGPUsWithheld
        expr: max by (node) (gpugraft_gpus_withheld) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Working GPUs are not offered.
          description: gpugraft withholds the GPUs of {{ $labels.node }}, as it does while another driver serves the node.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#the-gpus-are-withheld
      - alert: GpugraftPartitionDestroyed
        expr: max by (node) (gpugraft_lost_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A MIG partition that is in use was destroyed.
          description: Another tool has destroyed {{ $value }} of the prepared partitions on {{ $labels.node }}.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#a-partition-was-destroyed
      - alert: GpugraftShareExceeded
        expr: sum by (node) (increase(gpugraft_share_excesses_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A claim has used more GPU memory than its share.
          description: A claim on {{ $labels.node }} has gone over its share. Its pod has a GPUMemoryExceeded Event.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#a-claim-is-over-its-share
      # These too may be found before the first scrape.
      - alert: GpugraftRecordsDamaged
        expr: |
          sum by (node) (
            increase(gpugraft_damaged_records_total[15m]) > 0
            or gpugraft_damaged_records_total > 0 and time() - process_start_time_seconds{job="gpugraft"} < 900
          )
        labels: {severity: warning}
        annotations:
          summary: Records of gpugraft's store are damaged.
          description: gpugraft has set damaged records aside on {{ $labels.node }}.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#records-are-damaged
