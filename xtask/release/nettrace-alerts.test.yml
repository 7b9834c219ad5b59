# For `promtool test rules`. It is not part of a release.
rule_files: [nettrace-alerts.yml]

tests:
  - name: a single burst that begins its series fires, and then resolves
    interval: 1m
    input_series:
      - {series: 'nettrace_uncounted_total{instance="a"}', values: 0x40}
      - series: nettrace_failed_connections_total{instance="a", cause="firewall", namespace="shop", workload="checkout"}
        values: _x15 212x25
      - series: nettrace_dropped_packets_total{instance="a", cause="firewall", namespace="shop", workload="checkout"}
        values: _x15 636x25
      - series: nettrace_dropped_packets_total{instance="a", cause="firewall", namespace="", workload=""}
        values: 0+500x40
    alert_rule_test:
      - {eval_time: 14m, alertname: NettraceConnectionsFailing}
      - eval_time: 16m
        alertname: NettraceConnectionsFailing
        exp_alerts:
          - exp_labels: &checkout {severity: warning, cause: firewall, namespace: shop, workload: checkout}
            exp_annotations:
              summary: 212 connections failed in 10 minutes [firewall]
              description: Run `nettrace history pod/shop/checkout --since 1h`.
      - eval_time: 16m
        alertname: NettracePodPacketsDropped
        exp_alerts:
          - exp_labels: *checkout
            exp_annotations:
              summary: 636 packets were dropped in 10 minutes [firewall]
              description: Run `nettrace history pod/shop/checkout --since 1h`.
      - {eval_time: 16m, alertname: NettraceLimitReached}
      - {eval_time: 30m, alertname: NettraceConnectionsFailing}
      - {eval_time: 30m, alertname: NettracePodPacketsDropped}

  - name: a small share of failures, and old ones at the first scrape, do not fire
    interval: 1m
    input_series:
      - {series: 'nettrace_uncounted_total{instance="a"}', values: 0x20}
      - {series: 'nettrace_connections_total{instance="a", namespace="shop", workload="web"}', values: 0+1000x20}
      - series: nettrace_failed_connections_total{instance="a", cause="reset", namespace="shop", workload="web"}
        values: 0+5x20
      - series: nettrace_failed_connections_total{instance="a", cause="firewall", namespace="shop", workload="db"}
        values: 900x20
    alert_rule_test:
      - {eval_time: 2m, alertname: NettraceConnectionsFailing}
      - {eval_time: 20m, alertname: NettraceConnectionsFailing}

  - name: a limit fires without a workload
    interval: 1m
    input_series:
      - series: nettrace_dropped_packets_total{instance="a", cause="conntrack-full", namespace="", workload=""}
        values: 1+1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: NettraceLimitReached
        exp_alerts:
          - exp_labels: {severity: warning, cause: conntrack-full}
            exp_annotations:
              summary: A table, a queue or a range is full [conntrack-full]
              description: Run `nettrace history --since 1h`.

  - name: a monitor's own troubles fire, and another job's do not
    interval: 1m
    input_series:
      - {series: 'nettrace_history_write_errors_total{instance="a"}', values: 0+15x20}
      - {series: 'nettrace_uncounted_total{instance="a"}', values: 0+100x20}
      - {series: 'nettrace_uncounted_total{job="nettrace", instance="b"}', values: 0x4 stale}
      - {series: 'up{job="nettrace", instance="b"}', values: 1x4 0x15}
      - {series: 'up{job="other", instance="b"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: NettraceHistoryNotWritten
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The monitor at a cannot write its history
              description: Its log says why. Run `nettrace history --since 1h` for the gaps.
      - eval_time: 20m
        alertname: NettraceMonitorOverloaded
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations:
              summary: Connections or drops come too fast for the monitor at a
              description: Run `nettrace history --since 1h` for those that it has counted.
      - eval_time: 20m
        alertname: NettraceMonitorDown
        exp_alerts:
          - exp_labels: {severity: warning, job: nettrace, instance: b}
            exp_annotations:
              summary: The monitor at b does not answer
              description: Run `nettrace history --since 1h` for what it kept, and for the gaps.
