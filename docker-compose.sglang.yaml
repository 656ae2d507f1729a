# Prefill and decode on SGLang:
#   docker compose -f docker-compose.yaml -f docker-compose.sglang.yaml up
x-sglang: &sglang
  image: triptych-sglang
  build: !override
    context: .
    dockerfile: Dockerfile.sglang

services:
  prefill:
    <<: *sglang
    environment:
      TRIPTYCH_BACKEND: sglang
      TRIPTYCH_SGLANG_SAMPLER: ${TRIPTYCH_SGLANG_SAMPLER:-native}
      TRIPTYCH_SGLANG_ARG: ${PREFILL_SGLANG_ARGS:-}
  decode:
    <<: *sglang
    environment:
      TRIPTYCH_BACKEND: sglang
      TRIPTYCH_SGLANG_SAMPLER: ${TRIPTYCH_SGLANG_SAMPLER:-native}
      TRIPTYCH_SGLANG_ARG: ${DECODE_SGLANG_ARGS:-}
