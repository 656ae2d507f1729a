# The prefill and decode stages in one container, named `decode`:
#   docker compose -f docker-compose.yaml -f deploy/compose/e+pd.yaml up
services:
  prefill: !reset null
  decode:
    command: [worker, --stages=pd, --port=50063]
  gateway:
    depends_on: !override [encoder, decode]
    environment:
      TRIPTYCH_PREFILL_ADDRESSES: decode:50063
