groups:
  - name: triptych
    rules:
      # An autoscaler acts above 2 s, so this fires when there is none, or it cannot keep up.
      # Every gateway reports the whole fleet's backlog, hence max and not sum.
      - alert: TriptychBacklog
        expr: max by (stage) (triptych_backlog_seconds) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.stage }} stage is {{ $value | humanizeDuration }} behind.
          description: Add {{ $labels.stage }} workers, or raise the autoscaler's maximum.

      # A stage's counter appears only with its first retries, which increase() would miss. So a
      # young counter counts whole. One or two retries may be mere cache misses.
      - alert: TriptychFailovers
        expr: |
          sum by (stage) (
            (triptych_retries_total and time() - triptych_retries_created < 10 * 60)
            or increase(triptych_retries_total[10m])
          ) >= 3
        labels:
          severity: warning
        annotations:
          summary: Requests are being run again after failures in the {{ $labels.stage }} stage.
          description: Look for workers that restart, or links that break, in the gateway's log.

      - alert: TriptychSlowTransport
        expr: sum by (stage, instance) (rate(triptych_transfer_bytes_total{transport=~".*tcp.*"}[10m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Tensors reach {{ $labels.stage }} {{ $labels.instance }} over TCP.
          description: Run `triptych doctor`, which measures each link and names its transport.

      - alert: TriptychFastPathOff
        expr: triptych_fast_path_failed == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.stage }} worker {{ $labels.instance }} does without its {{ $labels.path }}.
          description: Run `triptych doctor`, which gives the reason.
