apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: triptych
          image: triptych-gateway
          args:
            - gateway
            - --encoder-addresses=triptych-encoder:50060
            - --prefill-addresses=triptych-prefill:50060
            - --decode-addresses=triptych-decode:50060
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          resources:
            requests:
              cpu: "1"
              memory: 5Gi # its own, and --max-queued-bytes
              ephemeral-storage: 1Gi # it downloads no weights
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5} # requests still come until every node has dropped this pod
---
apiVersion: v1
kind: Service
metadata:
  name: triptych-gateway
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
