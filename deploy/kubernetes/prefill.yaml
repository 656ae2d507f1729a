apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-prefill
  labels: {triptych/kind: worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: triptych
          args: [prefill, --port=50060]
---
apiVersion: v1
kind: Service
metadata:
  name: triptych-prefill
spec:
  clusterIP: None # the name resolves to every ready pod
  selector: {app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 50060}
