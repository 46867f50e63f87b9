# promtool test rules alerts_test.yml
# A value comes each minute. Server a has the fault, and the others only come close to it.
rule_files:
  - alerts.yml

tests:
  - name: a server that stays away, and one that misses a scrape
    interval: 1m
    input_series:
      - {series: 'up{job="flipserve", instance="a"}', values: 1 0 0 0 1}
      - {series: 'up{job="flipserve", instance="b"}', values: 1 1 1 0 1}
      - {series: 'up{job="other", instance="c"}', values: 0 0 0 0 0}
    alert_rule_test:
      - {alertname: FlipserveDown, eval_time: 2m}
      - alertname: FlipserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: flipserve, instance: a}
            exp_annotations: {summary: "a does not answer, or is still in its first boot"}
      - {alertname: FlipserveDown, eval_time: 4m}

  - name: ranks that do not come back, and ranks that do
    interval: 1m
    input_series:
      - {series: 'flipserve_ready{instance="a"}', values: 1 0x6}
      - {series: 'flipserve_ready{instance="b"}', values: 1 0 0 0 1 1 0}
    alert_rule_test:
      - {alertname: FlipserveNotReady, eval_time: 5m}
      - alertname: FlipserveNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a fails its health check}

  - name: one restart, and a new launcher whose counter falls to zero
    interval: 1m
    input_series:
      - {series: 'flipserve_restarts_total{instance="a"}', values: 0 0 1x15}
      - {series: 'flipserve_restarts_total{instance="b"}', values: 3 3 0x15}
    alert_rule_test:
      - {alertname: FlipserveRestarted, eval_time: 1m}
      - alertname: FlipserveRestarted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a restarted its ranks}
      - {alertname: FlipserveRestarted, eval_time: 13m}

  - name: one refusal
    interval: 1m
    input_series:
      - {series: 'flipserve_resume_refusals_total{instance="a", reason="layout"}', values: 0 0 1x15}
      - {series: 'flipserve_resume_refusals_total{instance="a", reason="tokens"}', values: 0x17}
    alert_rule_test:
      - {alertname: FlipserveRefusals, eval_time: 1m}
      - alertname: FlipserveRefusals
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, reason: layout}
            exp_annotations: {summary: a refused a page or slot (layout)}
      - {alertname: FlipserveRefusals, eval_time: 13m}

  - name: flips that take 30% of the time, and 20%
    interval: 1m
    input_series:
      - {series: 'flipserve_flip_seconds_sum{instance="a", direction="pp_to_tp"}', values: 0+12x20}
      - {series: 'flipserve_flip_seconds_sum{instance="a", direction="tp_to_pp"}', values: 0+6x20}
      - {series: 'flipserve_flip_seconds_sum{instance="b", direction="pp_to_tp"}', values: 0+6x20}
      - {series: 'flipserve_flip_seconds_sum{instance="b", direction="tp_to_pp"}', values: 0+6x20}
    alert_rule_test:
      - {alertname: FlipserveFlipStorm, eval_time: 10m}
      - alertname: FlipserveFlipStorm
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a spends 30% of its time in flips}

  - name: a server that is stuck, and ones that are busy, idle, paused and restarting
    interval: 1m
    input_series:
      - {series: 'flipserve_computed_tokens_total{instance="a", phase="tp", kind="decode"}', values: 0 50 90x9}
      - {series: 'flipserve_requests_running{instance="a"}', values: 0x9}
      - {series: 'flipserve_requests_waiting{instance="a"}', values: 2x9}
      - {series: 'flipserve_paused{instance="a"}', values: 0x9}
      - {series: 'flipserve_ready{instance="a"}', values: 1x9}
      - {series: 'flipserve_computed_tokens_total{instance="busy", phase="tp", kind="decode"}', values: 0x9}
      - {series: 'flipserve_computed_tokens_total{instance="busy", phase="pp", kind="prefill"}', values: 0+9x9}
      - {series: 'flipserve_requests_running{instance="busy"}', values: 2x9}
      - {series: 'flipserve_requests_waiting{instance="busy"}', values: 0x9}
      - {series: 'flipserve_paused{instance="busy"}', values: 0x9}
      - {series: 'flipserve_ready{instance="busy"}', values: 1x9}
      - {series: 'flipserve_computed_tokens_total{instance="scoring", phase="pp", kind="prefill"}', values: 0x9}
      - {series: 'flipserve_skimmed_tokens_total{instance="scoring"}', values: 0+9x9}
      - {series: 'flipserve_requests_running{instance="scoring"}', values: 2x9}
      - {series: 'flipserve_requests_waiting{instance="scoring"}', values: 0x9}
      - {series: 'flipserve_paused{instance="scoring"}', values: 0x9}
      - {series: 'flipserve_ready{instance="scoring"}', values: 1x9}
      - {series: 'flipserve_computed_tokens_total{instance="idle", phase="tp", kind="decode"}', values: 0x9}
      - {series: 'flipserve_requests_running{instance="idle"}', values: 0x9}
      - {series: 'flipserve_requests_waiting{instance="idle"}', values: 0x9}
      - {series: 'flipserve_paused{instance="idle"}', values: 0x9}
      - {series: 'flipserve_ready{instance="idle"}', values: 1x9}
      - {series: 'flipserve_computed_tokens_total{instance="paused", phase="tp", kind="decode"}', values: 0x9}
      - {series: 'flipserve_requests_running{instance="paused"}', values: 2x9}
      - {series: 'flipserve_requests_waiting{instance="paused"}', values: 0x9}
      - {series: 'flipserve_paused{instance="paused"}', values: 1x9}
      - {series: 'flipserve_ready{instance="paused"}', values: 1x9}
      - {series: 'flipserve_computed_tokens_total{instance="restarting", phase="tp", kind="decode"}', values: 0x9}
      - {series: 'flipserve_requests_running{instance="restarting"}', values: 0x9}
      - {series: 'flipserve_requests_waiting{instance="restarting"}', values: 2x9}
      - {series: 'flipserve_paused{instance="restarting"}', values: 0x9}
      - {series: 'flipserve_ready{instance="restarting"}', values: 0x9}
    alert_rule_test:
      - {alertname: FlipserveStuck, eval_time: 3m}
      - alertname: FlipserveStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a has requests but computes nothing}

  - name: 5% of tokens late, 0.5%, and no tokens at all
    interval: 1m
    input_series:
      - {series: 'flipserve_decode_stall_overruns_total{instance="a"}', values: 0+50x20}
      - {series: 'flipserve_inter_token_latency_seconds_count{instance="a"}', values: 0+1000x20}
      - {series: 'flipserve_decode_stall_overruns_total{instance="b"}', values: 0+5x20}
      - {series: 'flipserve_inter_token_latency_seconds_count{instance="b"}', values: 0+1000x20}
      - {series: 'flipserve_decode_stall_overruns_total{instance="c"}', values: 0x20}
      - {series: 'flipserve_inter_token_latency_seconds_count{instance="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: FlipserveStreamsStall, eval_time: 10m}
      - alertname: FlipserveStreamsStall
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: 5% of tokens on a come later than --max-decode-stall}

  - name: a pool that requests fill, one that the cache fills, and one of size zero
    interval: 1m
    input_series:
      - {series: 'flipserve_pool_slots{instance="a", pool="kv", state="active"}', values: 95x20}
      - {series: 'flipserve_pool_slots{instance="a", pool="kv", state="cached"}', values: 5x20}
      - {series: 'flipserve_pool_slots{instance="a", pool="state", state="active"}', values: 0x20}
      - {series: 'flipserve_pool_slots{instance="b", pool="kv", state="active"}', values: 85x20}
      - {series: 'flipserve_pool_slots{instance="b", pool="kv", state="cached"}', values: 15x20}
      - {series: 'flipserve_pool_slots{instance="b", pool="kv", state="free"}', values: 0x20}
    alert_rule_test:
      - {alertname: FlipservePoolExhausted, eval_time: 9m}
      - alertname: FlipservePoolExhausted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: kv}
            exp_annotations: {summary: Requests hold 95% of the kv pool of a}

  - name: a failed operation on one tier, and later a damaged entry in the other
    interval: 1m
    input_series:
      - {series: 'flipserve_store_errors_total{instance="a", tier="storage"}', values: 0 0 1x20}
      - {series: 'flipserve_store_damaged_entries_total{instance="a", tier="storage"}', values: 0x22}
      - {series: 'flipserve_store_errors_total{instance="a", tier="host"}', values: 0x22}
      - {series: 'flipserve_store_damaged_entries_total{instance="a", tier="host"}', values: 0x15 1x6}
    alert_rule_test:
      - {alertname: FlipserveStoreErrors, eval_time: 1m}
      - alertname: FlipserveStoreErrors
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tier: storage}
            exp_annotations: {summary: "The storage tier of a fails, or holds damaged entries"}
      - alertname: FlipserveStoreErrors
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tier: host}
            exp_annotations: {summary: "The host tier of a fails, or holds damaged entries"}

  - name: all work rejected while probes succeed; a few rejected; clients that leave; one burst
    interval: 1m
    input_series:
      - {series: 'flipserve_http_requests_total{instance="a", route="/v1/chat/completions", status="401"}', values: 0+6x20}
      - {series: 'flipserve_http_requests_total{instance="a", route="/v1/messages", status="503"}', values: 0+6x20}
      - {series: 'flipserve_http_requests_total{instance="a", route="/health", status="200"}', values: 0+600x20}
      - {series: 'flipserve_http_requests_total{instance="b", route="/generate", status="200"}', values: 0+95x20}
      - {series: 'flipserve_http_requests_total{instance="b", route="/generate", status="400"}', values: 0+5x20}
      - {series: 'flipserve_http_requests_total{instance="b", route="/generate", status="499"}', values: 0+500x20}
      - {series: 'flipserve_http_requests_total{instance="b", route="other", status="404"}', values: 0+500x20}
      - {series: 'flipserve_http_requests_total{instance="c", route="/generate", status="429"}', values: 0 0 900x18}
    alert_rule_test:
      - {alertname: FlipserveRequestsRejected, eval_time: 5m}
      - alertname: FlipserveRequestsRejected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a answers 100% of requests with an error}

  - name: requests that fail after their 200, and requests that are aborted
    interval: 1m
    input_series:
      - {series: 'flipserve_requests_finished_total{instance="a", reason="stop"}', values: 0+30x20}
      - {series: 'flipserve_requests_finished_total{instance="a", reason="error"}', values: 0+10x20}
      - {series: 'flipserve_requests_finished_total{instance="b", reason="abort"}', values: 0+99x20}
      - {series: 'flipserve_requests_finished_total{instance="b", reason="error"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: FlipserveRequestsFail, eval_time: 5m}
      - alertname: FlipserveRequestsFail
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: 25% of the requests that a accepts end in an error}
