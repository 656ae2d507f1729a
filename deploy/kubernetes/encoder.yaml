apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-encoder
  labels: {triptych/kind: worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: encoder}
  template:
    metadata:
      labels: {app.kubernetes.io/component: encoder}
    spec:
      containers:
        - name: triptych
          args: [encoder, --port=50060]
---
apiVersion: v1
kind: Service
metadata:
  name: triptych-encoder
spec:
  clusterIP: None # the name resolves to every ready pod
  selector: {app.kubernetes.io/component: encoder}
  ports:
    - {name: grpc, port: 50060}
