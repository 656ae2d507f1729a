# NIXL has no authentication, so only Triptych's own pods may reach the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triptych-workers
spec:
  podSelector:
    matchLabels: {triptych/kind: worker}
  policyTypes: [Ingress]
  ingress:
    - from: # on every port, since UCX picks its own
        - podSelector:
            matchLabels: {app.kubernetes.io/name: triptych}
    - ports:
        - port: metrics
