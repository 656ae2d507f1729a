# The bridge: a second set of workers, which serves while those of ../kubernetes are replaced. It
# takes their model and images, and joins their Services. docs/guides/upgrades.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../kubernetes]

nameSuffix: -bridge

labels:
  - pairs: {triptych/bridge: "true"}
    includeSelectors: true

# When the model changes, these carry all the traffic until the other workers are back.
replicas:
  - {name: triptych-encoder, count: 1}
  - {name: triptych-prefill, count: 1}
  - {name: triptych-decode, count: 1}

patches:
  - target: {kind: Service|NetworkPolicy}
    patch: &delete |
      $patch: delete
      kind: any
      metadata: {name: any}
  - target: {kind: Deployment, name: triptych-gateway}
    patch: *delete
