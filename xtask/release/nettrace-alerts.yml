# Prometheus rules for `nettrace monitor --metrics`. The thresholds are starting points.
#
# Scrape with `honor_labels: true` if your targets have a `namespace` label of their own.
# Unless the monitors are standing agents, add --launch or --via to the commands.
groups:
  - name: nettrace
    rules:
      # A series begins with its first failures, which increase() leaves out. So one that is new on a
      # monitor that was already being scraped counts in full.
      - record: workload_cause:nettrace_failed_connections:increase10m
        expr: |
          sum by (namespace, workload, cause) (
            (
              nettrace_failed_connections_total unless nettrace_failed_connections_total offset 10m
              and on (job, instance) nettrace_uncounted_total offset 10m
            )
            or increase(nettrace_failed_connections_total[10m])
          )
      - record: workload_cause:nettrace_dropped_packets:increase10m
        expr: |
          sum by (namespace, workload, cause) (
            (
              nettrace_dropped_packets_total unless nettrace_dropped_packets_total offset 10m
              and on (job, instance) nettrace_uncounted_total offset 10m
            )
            or increase(nettrace_dropped_packets_total[10m])
          )

      # At least 10, and at least one for every 20 that work.
      - alert: NettraceConnectionsFailing
        expr: |
          workload_cause:nettrace_failed_connections:increase10m >= 10
          unless
          workload_cause:nettrace_failed_connections:increase10m * 20
            < on (namespace, workload) group_left ()
          sum by (namespace, workload) (increase(nettrace_connections_total[10m]))
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | printf "%.0f" }} connections failed in 10 minutes [{{ $labels.cause }}]'
          description: &of_the_workload >-
            Run `nettrace history
            {{- if and $labels.workload (ne $labels.workload "other") }} pod/{{ $labels.namespace }}/{{ $labels.workload }}{{ end }}
            --since 1h`.

      # Without a workload, most drops are a node's firewall keeping strangers out.
      - alert: NettracePodPacketsDropped
        expr: workload_cause:nettrace_dropped_packets:increase10m{workload!="", cause!="unknown"} >= 100
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | printf "%.0f" }} packets were dropped in 10 minutes [{{ $labels.cause }}]'
          description: *of_the_workload

      - alert: NettraceLimitReached
        expr: |
          workload_cause:nettrace_failed_connections:increase10m{cause=~"conntrack-full|file-limit|listen-queue-full|ports-exhausted"} > 0
          or
          workload_cause:nettrace_dropped_packets:increase10m{cause=~"conntrack-full|file-limit|listen-queue-full|ports-exhausted"} > 0
        labels:
          severity: warning
        annotations:
          summary: A table, a queue or a range is full [{{ $labels.cause }}]
          description: *of_the_workload

      - alert: NettraceHistoryNotWritten
        expr: increase(nettrace_history_write_errors_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The monitor at {{ $labels.instance }} cannot write its history
          description: Its log says why. Run `nettrace history --since 1h` for the gaps.

      - alert: NettraceMonitorOverloaded
        expr: increase(nettrace_uncounted_total[5m]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: Connections or drops come too fast for the monitor at {{ $labels.instance }}
          description: Run `nettrace history --since 1h` for those that it has counted.

      - alert: NettraceMonitorDown
        expr: up == 0 and on (job, instance) last_over_time(nettrace_uncounted_total[1d])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The monitor at {{ $labels.instance }} does not answer
          description: Run `nettrace history --since 1h` for what it kept, and for the gaps.
