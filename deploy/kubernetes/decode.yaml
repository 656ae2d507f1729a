apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-decode
  labels: {triptych/kind: worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: triptych
          args: [decode, --port=50060]
---
apiVersion: v1
kind: Service
metadata:
  name: triptych-decode
spec:
  clusterIP: None # the name resolves to every ready pod
  selector: {app.kubernetes.io/component: decode}
  ports:
    - {name: grpc, port: 50060}
