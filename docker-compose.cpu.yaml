# The same stack with SmolVLM-256M and no GPU:
#   docker compose -f docker-compose.yaml -f docker-compose.cpu.yaml up
x-model: &model
  TRIPTYCH_MODEL: ${TRIPTYCH_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}

# On shared cores, answers in progress come first. Between containers only cpu_shares says so.
services:
  gateway:
    environment: *model
  encoder:
    build: !reset null
    deploy: !reset null
    cpu_shares: 128
    environment:
      <<: *model
      TRIPTYCH_DEVICE: cpu
      GOMP_SPINCOUNT: "1000"
  prefill:
    image: triptych-worker
    deploy: !reset null
    cpu_shares: 384
    environment:
      <<: *model
      TRIPTYCH_DEVICE: cpu
      GOMP_SPINCOUNT: "1000"
  decode:
    image: triptych-worker # a CPU has no use for SGLang
    build:
      target: worker
    deploy: !reset null
    environment:
      <<: *model
      TRIPTYCH_DEVICE: cpu
      GOMP_SPINCOUNT: "1000"
