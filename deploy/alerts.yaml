# Prometheus rules. After a change, run: promtool test rules deploy/alerts.test.yaml
groups:
  - name: jaxserve-faults
    rules:
      - alert: JaxserveUnreachable
        expr: up{job="jaxserve"} == 0  # The only rule that knows the scrape job's name.
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: It is down, or still starting, or the scrape's key is wrong.

      - alert: JaxserveCoreRestarted
        expr: sum by (job, instance, cause) (increase(jaxserve:core_restarts_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "A core failed ({{ $labels.cause }}). The incident folder has a report."

      - alert: JaxserveCoreKeepsRestarting
        # Finding one request to blame takes a few restarts.
        expr: sum by (job, instance) (increase(jaxserve:core_restarts_total[30m])) > 10
        labels: {severity: critical}
        annotations:
          summary: Cores have failed over 10 times in 30 minutes. Check the device and its memory.

      - alert: JaxserveRecoveryOverdue
        expr: max by (job, instance, replica) (jaxserve:replica_recovering_seconds) > 120
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.replica }} has been recovering for over 2 minutes. Its log says why."

      - alert: JaxserveRecoveriesSlow
        expr: |
          sum by (job, instance) (increase(jaxserve:recovery_seconds_sum[1h]))
            / sum by (job, instance) (increase(jaxserve:recovery_seconds_count[1h])) > 30
        labels: {severity: warning}
        annotations:
          summary: Recoveries take over 30 s on average. Check that compiled programs can be cached on disk.

      - alert: JaxserveRequestBlamed
        expr: sum by (job, instance) (increase(jaxserve:blamed_requests_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request brought the core down even when it ran alone. An incident report names it.

      - alert: JaxserveCompiledWhileServing
        expr: sum by (job, instance) (increase(jaxserve:compiles_while_serving_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Streams waited for the compiler, which is a bug in jaxserve.

  - name: jaxserve-calls
    rules:
      - alert: JaxserveRequestsFailing
        # A stream that fails has had its 200 already, so the next rule does not see it.
        expr: |
          sum by (job, instance) (rate(jaxserve:failed_requests_total[5m]))
            / sum by (job, instance) (rate(vllm:e2e_request_latency_seconds_count[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail in the engine.

      - alert: JaxserveServerErrors
        expr: |
          sum by (job, instance) (rate(jaxserve:http_responses_total{status=~"5..", handler!~"/health|/ping"}[5m]))
            / sum by (job, instance) (rate(http_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of calls get a 5xx status.

      - alert: JaxserveKeysRefused
        # Scanners ask for routes that do not exist, and those are labelled none.
        expr: |
          sum by (job, instance) (rate(jaxserve:http_responses_total{status="401", handler!~"none|/metrics"}[5m]))
            / sum by (job, instance) (rate(http_requests_total{handler!="none"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of calls bring a wrong key, or none. The access log has their addresses.

      - alert: JaxserveOverloaded
        expr: |
          sum by (job, instance) (rate(jaxserve:http_responses_total{status="429"}[5m]))
            / sum by (job, instance) (rate(http_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of calls are turned away with a 429. Add replicas or servers.
