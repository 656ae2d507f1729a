apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # An old pod goes first. On a full cluster, a new one would wait for its GPU for ever.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {triptych/kind: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      containers:
        - name: triptych
          image: triptych-worker
          env:
            - {name: TRIPTYCH_DEVICE, value: cuda}
            - {name: TRIPTYCH_METRICS_PORT, value: "9090"}
            - name: TRIPTYCH_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 50060}
            - {name: metrics, containerPort: 9090}
          resources:
            requests:
              cpu: "4"
              memory: 24Gi
              ephemeral-storage: 24Gi # the default model's 17 GB, and the kernels
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: kernels, mountPath: /home/triptych/.cache}
          startupProbe:
            grpc: {port: 50060, service: liveness}
            periodSeconds: 5
            failureThreshold: 360 # the first start downloads the model
          livenessProbe:
            grpc: {port: 50060, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 50060}
            periodSeconds: 2
            timeoutSeconds: 5
      volumes:
        - name: kernels
          emptyDir: {} # a container that restarts need not compile them again
