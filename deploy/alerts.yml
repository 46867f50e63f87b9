# docs/monitoring.md says what to do about each. Test a change: promtool test rules alerts_test.yml
groups:
  - name: flipserve
    rules:
      - alert: FlipserveDown
        expr: up{job="flipserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or is still in its first boot"

      - alert: FlipserveNotReady
        expr: flipserve_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails its health check"

      - alert: FlipserveRestarted
        expr: increase(flipserve_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted its ranks"

      - alert: FlipserveRefusals
        expr: increase(flipserve_resume_refusals_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refused a page or slot ({{ $labels.reason }})"

      # Probes, scrapes and the dashboard's polls succeed on a server that rejects all real work,
      # so only the routes that generate count. A 499 is a client that left.
      - alert: FlipserveRequestsRejected
        expr: |
          sum without (route, status) (rate(flipserve_http_requests_total{route=~"/generate|/v1/(completions|chat/completions|responses|messages)", status!~"2..|499"}[5m]))
          / sum without (route, status) (rate(flipserve_http_requests_total{route=~"/generate|/v1/(completions|chat/completions|responses|messages)", status!="499"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} of requests with an error"

      # A stream that fails has already had its 200.
      - alert: FlipserveRequestsFail
        expr: |
          sum without (reason) (rate(flipserve_requests_finished_total{reason="error"}[5m]))
          / sum without (reason) (rate(flipserve_requests_finished_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests that {{ $labels.instance }} accepts end in an error"

      # Flips may be frequent by design, so this looks at their share of the time.
      - alert: FlipserveFlipStorm
        expr: sum without (direction) (rate(flipserve_flip_seconds_sum[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} spends {{ $value | humanizePercentage }} of its time in flips"

      - alert: FlipserveStuck
        expr: |
          flipserve_requests_running + flipserve_requests_waiting > 0
          and sum without (phase, kind) (rate(flipserve_computed_tokens_total[2m])) == 0
          and flipserve_paused == 0
          and flipserve_ready == 1
          unless rate(flipserve_skimmed_tokens_total[2m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests but computes nothing"

      - alert: FlipserveStreamsStall
        expr: |
          rate(flipserve_decode_stall_overruns_total[5m])
          / rate(flipserve_inter_token_latency_seconds_count[5m]) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of tokens on {{ $labels.instance }} come later than --max-decode-stall"

      # Cached entries give way on demand, so a pool with none free is not yet exhausted.
      - alert: FlipservePoolExhausted
        expr: |
          sum without (state) (avg_over_time(flipserve_pool_slots{state="active"}[5m]))
          / sum without (state) (flipserve_pool_slots) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests hold {{ $value | humanizePercentage }} of the {{ $labels.pool }} pool of {{ $labels.instance }}"

      - alert: FlipserveStoreErrors
        expr: |
          increase(flipserve_store_errors_total[10m])
          + increase(flipserve_store_damaged_entries_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} fails, or holds damaged entries"
