# Further rules where compute domains are on. They also need the controller's metrics.
groups:
  - name: gpugraft-compute-domains
    rules:
      - alert: GpugraftIMEXNotReady
        expr: max by (node) (gpugraft_imex_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node's IMEX daemon is not ready.
          description: Pods with a ComputeDomain do not start on {{ $labels.node }}. gpugraft status there gives the reason.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#imex-is-not-ready
      - alert: GpugraftControllerNotWorking
        expr: count(gpugraft_imex_ready) unless max(gpugraft_controller_working) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No controller looks after the ComputeDomains.
          description: Jobs run on, but new domains get no channel, and new nodes no place in their clique.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#the-controller-is-not-working
      - alert: GpugraftChannelsRunningOut
        expr: max(gpugraft_imex_channels{state="free"}) < 0.1 * max(gpugraft_imex_channels{state="assigned"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Few IMEX channels are left.
          description: Only {{ $value }} channels are free. A new ComputeDomain waits when there is none.
          runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#channels-are-running-out
