# The same stack with SmolVLM-256M and no GPU:
#   docker compose -f docker-compose.yaml -f docker-compose.cpu.yaml up
x-model: &model
  TRIPTYCH_MODEL: ${TRIPTYCH_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}

# On shared cores, answers in progress come first. Between containers only cpu_shares says so.
services:
  gateway:
    environment: *model
  encoder:
    deploy: !reset null
    cpu_shares: 128
    environment:
      <<: *model
      TRIPTYCH_DEVICE: cpu
      GOMP_SPINCOUNT: "1000"
  prefill:
    deploy: !reset null
    cpu_shares: 384
    environment:
      <<: *model
      TRIPTYCH_DEVICE: cpu
      GOMP_SPINCOUNT: "1000"
  decode:
    deploy: !reset null
    environment:
      <<: *model
      TRIPTYCH_DEVICE: cpu
      GOMP_SPINCOUNT: "1000"
