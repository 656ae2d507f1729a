# The encoder, prefill and decode stages in one container, named `decode`:
#   docker compose -f docker-compose.yaml -f deploy/compose/epd.yaml up
services:
  encoder: !reset null
  prefill: !reset null
  decode:
    command: [worker, --stages=epd, --port=50063]
  gateway:
    depends_on: !override [decode]
    environment:
      TRIPTYCH_ENCODER_ADDRESSES: decode:50063
      TRIPTYCH_PREFILL_ADDRESSES: decode:50063
