# Prometheus rules for vLLM servers that run the connector. docs/guides/deployment.md says what to do about each.
groups:
  - name: kvcompress
    rules:
      - alert: KVCompressTierDown
        expr: min by (instance, tier) (vllm:kvcompress_tier_available{process="frontend"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} skips {{ $labels.tier }}, and computes its prompts again."
      - alert: KVCompressTierErrors
        expr: sum by (instance, tier) (rate(vllm:kvcompress_tier_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Calls from {{ $labels.instance }} to {{ $labels.tier }} keep failing."
      - alert: KVCompressDamagedEntries
        expr: sum by (tier) (increase(vllm:kvcompress_tier_damaged_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tier }} held damaged or altered entries. They were not used."
      - alert: KVCompressSavesLost
        expr: >-
          sum by (instance) (rate(vllm:kvcompress_dropped_writes_total[5m]) + rate(vllm:kvcompress_failed_writes_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping saves, or failing to encode them."
      - alert: KVCompressLoadsFail
        expr: >-
          sum by (instance) (rate(vllm:kvcompress_failed_loads_total[10m]))
          > 0.05 * sum by (instance) (rate(vllm:kvcompress_requests_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} hit, and then fail to load."
      - alert: KVCompressSlowLoads
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(vllm:kvcompress_load_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty loads on {{ $labels.instance }} takes over a second."
      - alert: KVCompressHandoffsMissed
        expr: sum by (instance) (rate(vllm:kvcompress_missed_handoffs_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The decode server {{ $labels.instance }} computes prompts that a prefill server was to store."
      - alert: KVCompressRequestsBypass
        expr: >-
          sum by (instance, reason)
          (rate(vllm:kvcompress_bypassed_requests_total{reason=~"wrong_params|adapter|lookup_failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} bypass the store: {{ $labels.reason }}."
