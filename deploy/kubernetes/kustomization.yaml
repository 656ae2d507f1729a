apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [gateway.yaml, encoder.yaml, prefill.yaml, decode.yaml, network-policy.yaml]

labels:
  - pairs: {app.kubernetes.io/name: triptych}
    includeSelectors: true

patches:
  - path: every-pod.patch.yaml
    target: {kind: Deployment}
  - path: worker.patch.yaml
    target: {kind: Deployment, labelSelector: triptych/kind=worker}

configMapGenerator:
  - name: triptych
    literals:
      - TRIPTYCH_MODEL=Qwen/Qwen2.5-VL-7B-Instruct
      - TRIPTYCH_DRAIN_SECONDS=120
      # Narrow this to the cluster's pod network.
      - TRIPTYCH_ALLOWED_PEERS=10.0.0.0/8,100.64.0.0/10,172.16.0.0/12,192.168.0.0/16

# Point these at where you pushed the images.
images:
  - {name: triptych-gateway, newName: triptych-gateway, newTag: 0.2.0}
  - {name: triptych-worker, newName: triptych-worker, newTag: 0.2.0}
