# Unit tests for promtool, with one sample a minute. Most ask for every alert
# that fires, so each also shows that the other nodes and alerts stay quiet.
rule_files: [../../../deploy/helm/gpugraft/files/alerts.yaml, ../../../deploy/helm/gpugraft/files/domain-alerts.yaml]
tests:
  - name: a busy and healthy node raises nothing
    interval: 1m
    input_series:
      - &scraped {series: 'up{job="gpugraft", node="a"}', values: 1x60}
      - {series: 'up{job="other", node="b"}', values: 0x60}
      - {series: 'process_start_time_seconds{job="gpugraft", node="a"}', values: 0x60}
      - {series: 'gpugraft_ready{job="gpugraft", node="a"}', values: 1x60}
      - {series: 'gpugraft_nri_connected{job="gpugraft", node="a"}', values: 1x60}
      - {series: 'gpugraft_gpus_withheld{job="gpugraft", node="a"}', values: 0x60}
      - {series: 'gpugraft_lost_partitions{job="gpugraft", node="a"}', values: 0x60}
      - {series: 'gpugraft_missed_containers_total{job="gpugraft", node="a"}', values: 0x60}
      - {series: 'gpugraft_damaged_records_total{job="gpugraft", node="a"}', values: 0x60}
      - {series: 'gpugraft_refusals_total{job="gpugraft", node="a"}', values: 0x60}
      - {series: 'gpugraft_gpu_healthy{job="gpugraft", node="a", UUID="GPU-1", device="gpu-1"}', values: 1x60}
      - {series: 'gpugraft_prepare_duration_seconds_count{job="gpugraft", node="a", outcome="ok"}', values: 0+5x60}
      - {series: 'gpugraft_prepare_duration_seconds_count{job="gpugraft", node="a", outcome="error"}', values: 0x60}
      - {series: 'gpugraft_hook_duration_seconds_bucket{job="gpugraft", node="a", le="0.01"}', values: 0+5x60}
      - {series: 'gpugraft_hook_duration_seconds_bucket{job="gpugraft", node="a", le="+Inf"}', values: 0+5x60}
    promql_expr_test:
      - {eval_time: 60m, expr: 'count_over_time(ALERTS[1h])', exp_samples: []}

  - name: either server tells that the other is away
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_nri_servers{job="gpugraft", node="no-standby"}', values: 1x20}
      - {series: 'gpugraft_nri_servers{job="gpugraft-standby", node="no-driver"}', values: 1x20}
      - {series: 'gpugraft_nri_servers{job="gpugraft", node="both"}', values: 2x20}
      - {series: 'gpugraft_nri_servers{job="gpugraft", node="restarted"}', values: 1 1 1 1 2x16}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
      - eval_time: 5m
        expr: 'count without (alertstate, severity) (ALERTS{alertstate="firing"})'
        exp_samples:
          - {labels: '{alertname="GpugraftOneServer", node="no-standby"}', value: 1}
          - {labels: '{alertname="GpugraftOneServer", node="no-driver"}', value: 1}

  - name: no target at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x20}
    promql_expr_test:
      - {eval_time: 14m, expr: &firing 'count without (alertstate, severity) (ALERTS{alertstate="firing"})', exp_samples: []}
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="GpugraftAbsent", job="gpugraft"}', value: 1}

  - name: a node is down, unready or disconnected only if all of its pods are
    interval: 1m
    input_series:
      - {series: 'up{job="gpugraft", node="down"}', values: 0x20}
      - {series: 'gpugraft_ready{node="unready"}', values: 0x20}
      - {series: 'gpugraft_nri_connected{node="unready"}', values: 1x20}
      - {series: 'gpugraft_gpus_withheld{node="unready"}', values: 0x20}
      - {series: 'gpugraft_ready{node="disconnected"}', values: 0x20}
      - {series: 'gpugraft_nri_connected{node="disconnected"}', values: 0x20}
      - {series: 'gpugraft_ready{node="withheld"}', values: 0x20}
      - {series: 'gpugraft_gpus_withheld{node="withheld"}', values: 1x20}
      - {series: 'up{job="gpugraft", node="rolling", pod="old"}', values: 1x20}
      - {series: 'up{job="gpugraft", node="rolling", pod="new"}', values: 0x20}
      - {series: 'gpugraft_ready{node="waiting", pod="old"}', values: 1x20}
      - {series: 'gpugraft_ready{node="waiting", pod="new"}', values: 0x20}
      - {series: 'gpugraft_nri_connected{node="waiting", pod="old"}', values: 1x20}
      - {series: 'gpugraft_nri_connected{node="waiting", pod="new"}', values: 0x20}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - eval_time: 14m
        expr: *firing
        exp_samples:
          - &down {labels: '{alertname="GpugraftDown", node="down"}', value: 1}
          - &disconnected {labels: '{alertname="GpugraftHookDisconnected", node="disconnected"}', value: 1}
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - *down
          - *disconnected
          - {labels: '{alertname="GpugraftNotReady", node="unready"}', value: 1}
          - {labels: '{alertname="GpugraftGPUsWithheld", node="withheld"}', value: 1}

  - name: only a node with GPUs is critical
    interval: 1m
    input_series:
      - {series: 'up{job="gpugraft", node="gpu"}', values: 1 0x600}
      - {series: 'gpugraft_gpu_healthy{node="gpu", UUID="GPU-1", device="gpu-1"}', values: 1 stale}
      - {series: 'up{job="gpugraft", node="cpu"}', values: 1 0x600}
      - {series: 'gpugraft_nri_connected{node="unhooked-gpu"}', values: 0x600}
      - {series: 'gpugraft_gpu_healthy{node="unhooked-gpu", UUID="GPU-2", device="gpu-2"}', values: 1x600}
      - {series: 'gpugraft_nri_connected{node="unhooked-cpu"}', values: 0x600}
    promql_expr_test:
      - eval_time: 10h
        expr: count by (alertname, node, severity) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpugraftDown", node="gpu", severity="critical"}', value: 1}
          - {labels: '{alertname="GpugraftDown", node="cpu", severity="warning"}', value: 1}
          - {labels: '{alertname="GpugraftHookDisconnected", node="unhooked-gpu", severity="critical"}', value: 1}
          - {labels: '{alertname="GpugraftHookDisconnected", node="unhooked-cpu", severity="warning"}', value: 1}

  - name: one missed container or damaged record is reported, even from before the first scrape
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_missed_containers_total{job="gpugraft", node="running"}', values: 0x19 1x40}
      - {series: 'gpugraft_damaged_records_total{job="gpugraft", node="running"}', values: 0x19 1x40}
      - {series: 'process_start_time_seconds{job="gpugraft", node="running"}', values: 0x60}
      - {series: 'gpugraft_missed_containers_total{job="gpugraft", node="new"}', values: _x20 1x40}
      - {series: 'gpugraft_damaged_records_total{job="gpugraft", node="new"}', values: _x20 1x40}
      - {series: 'process_start_time_seconds{job="gpugraft", node="new"}', values: _x20 1190x40}
      # It has found as many again, so the counter shows no reset.
      - {series: 'gpugraft_missed_containers_total{job="gpugraft", node="restarted"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="gpugraft", node="restarted"}', values: 0x19 1190x40}
    promql_expr_test:
      - {eval_time: 19m, expr: *firing, exp_samples: []}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="GpugraftContainersMissed", node="running"}', value: 1}
          - {labels: '{alertname="GpugraftContainersMissed", node="new"}', value: 1}
          - {labels: '{alertname="GpugraftContainersMissed", node="restarted"}', value: 1}
          - {labels: '{alertname="GpugraftRecordsDamaged", node="running"}', value: 1}
          - {labels: '{alertname="GpugraftRecordsDamaged", node="new"}', value: 1}
      - {eval_time: 36m, expr: *firing, exp_samples: []}

  - name: refusals, failures and slow answers are reported only if they go on
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_refusals_total{node="lasting"}', values: 0+1x30}
      - {series: 'gpugraft_refusals_total{node="once"}', values: 0 1x30}
      - {series: 'gpugraft_prepare_duration_seconds_count{node="lasting", outcome="error"}', values: 0+1x30}
      - {series: 'gpugraft_prepare_duration_seconds_count{node="once", outcome="error"}', values: 0 1x30}
      - {series: 'gpugraft_hook_duration_seconds_bucket{node="lasting", le="0.5"}', values: 0+9x30}
      - {series: 'gpugraft_hook_duration_seconds_bucket{node="lasting", le="1"}', values: 0+10x30}
      - {series: 'gpugraft_hook_duration_seconds_bucket{node="lasting", le="+Inf"}', values: 0+10x30}
      - {series: 'gpugraft_hook_duration_seconds_bucket{node="once", le="0.5"}', values: 0x30}
      - {series: 'gpugraft_hook_duration_seconds_bucket{node="once", le="1"}', values: 0 1x30}
      - {series: 'gpugraft_hook_duration_seconds_bucket{node="once", le="+Inf"}', values: 0 1x30}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing, exp_samples: []}
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="GpugraftContainersRefused", node="lasting"}', value: 1}
          - {labels: '{alertname="GpugraftPrepareFailing", node="lasting"}', value: 1}
          - {labels: '{alertname="GpugraftHookSlow", node="lasting"}', value: 1}

  - name: an excess is reported for a quarter of an hour
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_share_excesses_total{node="greedy"}', values: 0 1x30}
      - {series: 'gpugraft_share_excesses_total{node="modest"}', values: 0x30}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: [{labels: '{alertname="GpugraftShareExceeded", node="greedy"}', value: 1}]}
      - {eval_time: 17m, expr: *firing, exp_samples: []}

  - name: a fault of the hardware is reported once, until it is mended
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_gpu_healthy{node="a", pod="old", UUID="GPU-1", device="gpu-1"}', values: 1x4 0x4 1x4}
      - {series: 'gpugraft_gpu_healthy{node="a", pod="new", UUID="GPU-1", device="gpu-1"}', values: 1x4 0x4 1x4}
      - {series: 'gpugraft_gpu_healthy{node="a", pod="old", UUID="GPU-2", device="gpu-2"}', values: 1x14}
      - {series: 'gpugraft_lost_partitions{node="a"}', values: 0x4 2x4 0x4}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: []}
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="GpugraftGPUUnhealthy", node="a", UUID="GPU-1", device="gpu-1"}', value: 1}
          - {labels: '{alertname="GpugraftPartitionDestroyed", node="a"}', value: 1}
      - {eval_time: 10m, expr: *firing, exp_samples: []}
    alert_rule_test:
      - eval_time: 6m
        alertname: GpugraftGPUUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, node: a, UUID: GPU-1, device: gpu-1}
            exp_annotations:
              summary: A GPU is unhealthy.
              description: The GPU gpu-1 (GPU-1) on a is unhealthy. gpugraft_gpu_fault gives the kind of fault.
              runbook_url: https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#a-gpu-is-unhealthy

  - name: a quarantine is no fault, and hides none
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_gpu_healthy{node="a", UUID="GPU-1", device="planned"}', values: 0x9}
      - {series: 'gpugraft_gpu_fault{node="a", UUID="GPU-1", device="planned", kind="quarantine"}', values: 1x9}
      - {series: 'gpugraft_gpu_fault{node="a", UUID="GPU-1", device="planned", kind="xid"}', values: 0x9}
      - {series: 'gpugraft_gpu_healthy{node="a", UUID="GPU-2", device="both"}', values: 0x9}
      - {series: 'gpugraft_gpu_fault{node="a", UUID="GPU-2", device="both", kind="quarantine"}', values: 1x9}
      - {series: 'gpugraft_gpu_fault{node="a", UUID="GPU-2", device="both", kind="xid"}', values: 1x9}
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="GpugraftGPUUnhealthy", node="a", UUID="GPU-2", device="both"}', value: 1}

  - name: the join with dcgm-exporter gives each container its device's figure
    interval: 1m
    input_series:
      # A shared GPU, during a rollout of both programs. dcgm-exporter gives a whole GPU no GPU_I_ID.
      - {series: 'gpugraft_container_gpu{pod="old", UUID="GPU-1", GPU_I_ID="", device="gpu-1", workload_namespace="ml", workload_pod="first", workload_container="main", admin_access="false"}', values: "1"}
      - {series: 'gpugraft_container_gpu{pod="new", UUID="GPU-1", GPU_I_ID="", device="gpu-1", workload_namespace="ml", workload_pod="first", workload_container="main", admin_access="false"}', values: "1"}
      - {series: 'gpugraft_container_gpu{pod="new", UUID="GPU-1", GPU_I_ID="", device="gpu-1", workload_namespace="ml", workload_pod="second", workload_container="main", admin_access="false"}', values: "1"}
      - {series: 'gpugraft_container_gpu{pod="new", UUID="GPU-1", GPU_I_ID="", device="gpu-1", workload_namespace="ops", workload_pod="monitor", workload_container="main", admin_access="true"}', values: "1"}
      - {series: 'DCGM_FI_DEV_FB_USED{pod="dcgm-old", UUID="GPU-1", device="nvidia0"}', values: "4000"}
      - {series: 'DCGM_FI_DEV_FB_USED{pod="dcgm-new", UUID="GPU-1", device="nvidia0"}', values: "4000"}
      # Two partitions of one GPU, of which one is idle.
      - {series: 'gpugraft_container_gpu{pod="new", UUID="GPU-2", GPU_I_ID="7", device="mig-1", workload_namespace="ml", workload_pod="small", workload_container="main", admin_access="false"}', values: "1"}
      - {series: 'DCGM_FI_DEV_FB_USED{pod="dcgm-new", UUID="GPU-2", GPU_I_ID="7", GPU_I_PROFILE="1g.10gb", device="nvidia1"}', values: "500"}
      - {series: 'DCGM_FI_DEV_FB_USED{pod="dcgm-new", UUID="GPU-2", GPU_I_ID="8", GPU_I_PROFILE="1g.10gb", device="nvidia1"}', values: "10"}
    promql_expr_test:
      - eval_time: 0m
        expr: |
          max by (UUID, GPU_I_ID, workload_namespace, workload_pod, workload_container) (gpugraft_container_gpu{admin_access!="true"})
            * on (UUID, GPU_I_ID) group_left ()
          max by (UUID, GPU_I_ID) (DCGM_FI_DEV_FB_USED)
        exp_samples:
          - {labels: '{UUID="GPU-1", workload_namespace="ml", workload_pod="first", workload_container="main"}', value: 4000}
          - {labels: '{UUID="GPU-1", workload_namespace="ml", workload_pod="second", workload_container="main"}', value: 4000}
          - {labels: '{UUID="GPU-2", GPU_I_ID="7", workload_namespace="ml", workload_pod="small", workload_container="main"}', value: 500}

  - name: compute domains
    interval: 1m
    input_series:
      - *scraped
      - {series: 'gpugraft_imex_ready{job="gpugraft", node="a", clique="c.1"}', values: 1x40}
      - {series: 'gpugraft_imex_ready{job="gpugraft", node="b", clique="c.1"}', values: 1x20 0x19}
      - {series: 'gpugraft_controller_working{job="gpugraft-controller", node="a"}', values: 0x40}
      - {series: 'gpugraft_controller_working{job="gpugraft-controller", node="b"}', values: 1x20 0x19}
      - {series: 'gpugraft_imex_channels{job="gpugraft-controller", state="assigned"}', values: 1000x20 1900x19}
      - {series: 'gpugraft_imex_channels{job="gpugraft-controller", state="free"}', values: 1047x20 147x19}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: []}
      - eval_time: 31m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="GpugraftIMEXNotReady", node="b"}', value: 1}
          - {labels: '{alertname="GpugraftControllerNotWorking"}', value: 1}
          - {labels: '{alertname="GpugraftChannelsRunningOut"}', value: 1}
