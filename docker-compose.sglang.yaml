# Prefill and decode on SGLang:
#   docker compose -f docker-compose.yaml -f docker-compose.sglang.yaml up
# One service builds each tag. Here decode builds SGLang's, which leaves the workers' to the encoder.
services:
  encoder:
    build:
      context: .
      target: worker
  prefill:
    image: triptych-sglang
    environment:
      TRIPTYCH_BACKEND: sglang
      TRIPTYCH_SGLANG_SAMPLER: ${TRIPTYCH_SGLANG_SAMPLER:-triptych}
      TRIPTYCH_SGLANG_ARG: ${PREFILL_SGLANG_ARGS:-}
      TRIPTYCH_KV_MEMORY_FRACTION: ${PREFILL_KV_FRACTION:-${SGLANG_PREFILL_KV_FRACTION:-0.2}}
  decode:
    image: triptych-sglang
    build: !override
      context: .
      dockerfile: Dockerfile.sglang
    environment:
      TRIPTYCH_BACKEND: sglang
      TRIPTYCH_SGLANG_SAMPLER: ${TRIPTYCH_SGLANG_SAMPLER:-triptych}
      TRIPTYCH_SGLANG_ARG: ${DECODE_SGLANG_ARGS:-}
      TRIPTYCH_KV_MEMORY_FRACTION: ${DECODE_KV_FRACTION:-${SGLANG_DECODE_KV_FRACTION:-0.45}}
