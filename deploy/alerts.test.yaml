# promtool test rules deploy/alerts.test.yaml
# Each test lists every alert that fires, so the server named fine must raise none. A sample is a minute.
rule_files: [alerts.yaml]
tests:
  - name: faults
    interval: 1m
    input_series:
      - {series: 'up{job="jaxserve", instance="gone"}', values: 1x10 0x20}
      - {series: 'up{job="jaxserve", instance="fine"}', values: 1x17 0x2 1x10}
      - {series: 'jaxserve:core_restarts_total{instance="once", cause="hang"}', values: 0x15 1x15}
      - {series: 'jaxserve:core_restarts_total{instance="often", cause="crash"}', values: 0+2x8 16x20}
      - {series: 'jaxserve:core_restarts_total{instance="fine", cause="crash"}', values: 0 3x30}
      - {series: 'jaxserve:replica_recovering_seconds{instance="stuck", replica="1"}', values: 0x16 0+60x10}
      - {series: 'jaxserve:replica_recovering_seconds{instance="fine", replica="0"}', values: 0x19 20}
      - {series: 'jaxserve:recovery_seconds_sum{instance="slow"}', values: 0x5 90x25}
      - {series: 'jaxserve:recovery_seconds_count{instance="slow"}', values: 0x5 2x25}
      - {series: 'jaxserve:recovery_seconds_sum{instance="fine"}', values: 0x5 40x25}
      - {series: 'jaxserve:recovery_seconds_count{instance="fine"}', values: 0x5 2x25}
      - {series: 'jaxserve:blamed_requests_total{instance="poisoned"}', values: 0x10 1x20}
      - {series: 'jaxserve:blamed_requests_total{instance="fine"}', values: 0 1x30}
      - {series: 'jaxserve:compiles_while_serving_total{instance="compiling"}', values: 0x10 1x20}
      - {series: 'jaxserve:compiles_while_serving_total{instance="fine"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="JaxserveUnreachable", instance="gone"}', value: 1}
          - {labels: '{alertname="JaxserveCoreRestarted", instance="once"}', value: 1}
          - {labels: '{alertname="JaxserveCoreKeepsRestarting", instance="often"}', value: 1}
          - {labels: '{alertname="JaxserveRecoveryOverdue", instance="stuck"}', value: 1}
          - {labels: '{alertname="JaxserveRecoveriesSlow", instance="slow"}', value: 1}
          - {labels: '{alertname="JaxserveRequestBlamed", instance="poisoned"}', value: 1}
          - {labels: '{alertname="JaxserveCompiledWhileServing", instance="compiling"}', value: 1}
    alert_rule_test:
      - alertname: JaxserveCoreRestarted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, instance: once, cause: hang}
            exp_annotations: {summary: A core failed (hang). The incident folder has a report.}

  - name: calls
    interval: 1m
    input_series:
      - {series: 'jaxserve:failed_requests_total{instance="failing"}', values: 0+5x30}
      - {series: 'vllm:e2e_request_latency_seconds_count{instance="failing"}', values: 0+100x30}
      - {series: 'jaxserve:http_responses_total{instance="erring", handler="/score", status="503"}', values: 0+5x30}
      - {series: 'http_requests_total{instance="erring", handler="/score"}', values: 0+100x30}
      - {series: 'jaxserve:http_responses_total{instance="rotated", handler="/score", status="401"}', values: 0+9x30}
      - {series: 'http_requests_total{instance="rotated", handler="/score"}', values: 0+100x30}
      - {series: 'jaxserve:http_responses_total{instance="busy", handler="/score", status="429"}', values: 0+5x30}
      - {series: 'http_requests_total{instance="busy", handler="/score"}', values: 0+100x30}
      # A short burst of errors, a scanner, and probes during a drain.
      - {series: 'jaxserve:failed_requests_total{instance="fine"}', values: 0x17 50x13}
      - {series: 'vllm:e2e_request_latency_seconds_count{instance="fine"}', values: 0+100x30}
      - {series: 'jaxserve:http_responses_total{instance="fine", handler="/score", status="401"}', values: 0x17 99x13}
      - {series: 'jaxserve:http_responses_total{instance="fine", handler="none", status="401"}', values: 0+50x30}
      - {series: 'jaxserve:http_responses_total{instance="fine", handler="/health", status="503"}', values: 0+12x30}
      - {series: 'http_requests_total{instance="fine", handler="/score"}', values: 0+100x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="JaxserveRequestsFailing", instance="failing"}', value: 1}
          - {labels: '{alertname="JaxserveServerErrors", instance="erring"}', value: 1}
          - {labels: '{alertname="JaxserveKeysRefused", instance="rotated"}', value: 1}
          - {labels: '{alertname="JaxserveOverloaded", instance="busy"}', value: 1}
