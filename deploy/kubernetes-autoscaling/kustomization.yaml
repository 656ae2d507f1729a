# The stack of ../kubernetes, with each stage scaled by KEDA. docs/guides/scaling.md has the rule.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../kubernetes, encoder.yaml, prefill.yaml, decode.yaml]

patches:
  - path: every-stage.patch.yaml
    target: {kind: ScaledObject}

configMapGenerator:
  - name: autoscaling
    literals:
      # A Prometheus that scrapes this stack's pods, by their prometheus.io annotations.
      - PROMETHEUS=http://prometheus-server.monitoring.svc
    options:
      annotations: {config.kubernetes.io/local-config: "true"}

replacements:
  - source: {kind: ConfigMap, name: autoscaling, fieldPath: data.PROMETHEUS}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.serverAddress]
        options: {create: true}
