# Prefill and decode refuse to start where they would otherwise fall back from SGLang to HF:
#   docker compose -f docker-compose.yaml -f docker-compose.sglang.yaml up
services:
  prefill:
    environment:
      TRIPTYCH_BACKEND: sglang
  decode:
    environment:
      TRIPTYCH_BACKEND: sglang
