# Decode has no trigger for being busy, since one answer keeps it so. Its backlog grows as it fills.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: triptych-decode
spec:
  scaleTargetRef: {name: triptych-decode}
  maxReplicaCount: 8
  triggers:
    # Enough workers to get through what waits in two seconds. Each gateway reports the whole fleet.
    - name: backlog
      type: prometheus
      metricType: AverageValue
      metadata:
        query: >-
          max(avg_over_time(triptych_backlog_seconds{stage="decode"}[2m])
          * triptych_healthy_workers{stage="decode"})
        threshold: "2"
        ignoreNullValues: "false" # with no gateway to ask, the count stays as it is
