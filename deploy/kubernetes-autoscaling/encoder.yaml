apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: triptych-encoder
spec:
  scaleTargetRef: {name: triptych-encoder}
  maxReplicaCount: 8
  triggers:
    # Enough workers to get through what waits in two seconds. Each gateway reports the whole fleet.
    - name: backlog
      type: prometheus
      metricType: AverageValue
      metadata:
        query: >-
          max(avg_over_time(triptych_backlog_seconds{stage="encoder"}[2m])
          * triptych_healthy_workers{stage="encoder"})
        threshold: "2"
        ignoreNullValues: "false" # with no gateway to ask, the count stays as it is
    # Workers that keep up have no backlog. This keeps them, until they would be under 70% busy.
    - name: busy
      type: prometheus
      metricType: AverageValue
      metadata:
        # A rate needs two samples, and Prometheus scrapes once a minute by default.
        query: sum(rate(triptych_work_seconds_total{work="encoder"}[3m]))
        threshold: "0.7"
