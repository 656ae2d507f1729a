# The encoder and prefill stages in one container, named `prefill`:
#   docker compose -f docker-compose.yaml -f deploy/compose/ep+d.yaml up
services:
  encoder: !reset null
  prefill:
    command: [worker, --stages=ep, --port=50062]
  decode:
    environment:
      TRIPTYCH_BACKEND: hf # as prefill's is, beside the encoder
  gateway:
    depends_on: !override [prefill, decode]
    environment:
      TRIPTYCH_ENCODER_ADDRESSES: prefill:50062
