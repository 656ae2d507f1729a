apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # Covers a worker's drain, pull and download. A new gateway is not ready until the workers are.
  progressDeadlineSeconds: 3600
  template:
    spec:
      terminationGracePeriodSeconds: 135 # longer than TRIPTYCH_DRAIN_SECONDS
      enableServiceLinks: false # they would define TRIPTYCH_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triptych
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: triptych}
            - secretRef: {name: huggingface, optional: true} # with the key HF_TOKEN
            # With TRIPTYCH_API_KEY and TRIPTYCH_WORKER_TOKEN. No pod starts without it.
            - secretRef: {name: triptych-access}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          emptyDir: {} # use a shared volume to download the model only once
