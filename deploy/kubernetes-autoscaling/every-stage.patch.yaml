apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: any
spec:
  minReplicaCount: 1 # a gateway is ready only with a worker of every stage
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 0
          policies:
            # A worker takes minutes to load, and the backlog stays high until it has.
            - {type: Percent, value: 100, periodSeconds: 180}
        scaleDown:
          stabilizationWindowSeconds: 300
          policies:
            # One drain at a time: this is longer than a pod's terminationGracePeriodSeconds.
            - {type: Pods, value: 1, periodSeconds: 150}
