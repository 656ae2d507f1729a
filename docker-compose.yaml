# Qwen2.5-VL-7B on three GPUs. docs/guides/deployment.md has the variables, and other layouts.
name: triptych

x-environment: &environment
  TRIPTYCH_MODEL: ${TRIPTYCH_MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}
  TRIPTYCH_REVISION: ${TRIPTYCH_REVISION:-}
  TRIPTYCH_MAX_MODEL_LEN: ${TRIPTYCH_MAX_MODEL_LEN:-}
  TRIPTYCH_RUNNER: ${TRIPTYCH_RUNNER:-}
  TRIPTYCH_HOST: 0.0.0.0
  HF_TOKEN: ${HF_TOKEN:-}
  # Without a token, the services make one up and share it in the folder.
  TRIPTYCH_WORKER_TOKEN: ${TRIPTYCH_WORKER_TOKEN:-}
  TRIPTYCH_NO_WORKER_TOKEN: ${TRIPTYCH_NO_WORKER_TOKEN:-}
  TRIPTYCH_SECRETS_FOLDER: /secrets
  # An empty value turns tracing off.
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT-http://jaeger:4317}

x-worker-environment: &worker-environment
  <<: *environment
  TRIPTYCH_METRICS_PORT: 9090
  TRIPTYCH_CLAIMS_FOLDER: /claims
  TRIPTYCH_TRANSFER: ${TRIPTYCH_TRANSFER:-write}
  # The ranges that Docker makes its networks from.
  TRIPTYCH_ALLOWED_PEERS: ${TRIPTYCH_ALLOWED_PEERS:-172.16.0.0/12,192.168.0.0/16,10.0.0.0/8}

x-language-environment: &language-environment
  <<: *worker-environment
  TRIPTYCH_BACKEND: ${TRIPTYCH_BACKEND:-auto}
  TRIPTYCH_ENABLE_LORA: ${TRIPTYCH_ENABLE_LORA:-${TRIPTYCH_LORA_MODULES:+true}}
  TRIPTYCH_MAX_LORAS: ${TRIPTYCH_MAX_LORAS:-}
  TRIPTYCH_MAX_LORA_RANK: ${TRIPTYCH_MAX_LORA_RANK:-}

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30m # the first start downloads the model

x-service: &service
  restart: unless-stopped
  stop_grace_period: 45s # longer than --drain-seconds
  volumes:
    - ${MODEL_CACHE:-models}:/models
    - claims:/claims
    - secrets:/secrets
    - kernels:/home/triptych/.cache # what the workers compile as they start

x-worker-build: &worker-build
  context: .
  args:
    CUDA_MAJOR: ${CUDA_MAJOR:-13}
    TORCH_INDEX: ${TORCH_INDEX:-}

x-worker: &worker
  <<: *service
  image: triptych-worker
  pull_policy: never
  # Without these, and every GPU visible to every worker, tensors fall back to TCP.
  pid: service:anchor
  ipc: service:anchor
  depends_on: [anchor]
  ulimits:
    memlock: -1
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  gateway:
    <<: *service
    image: triptych-gateway
    pull_policy: never
    build:
      context: .
      target: gateway
    command: [gateway]
    init: true
    environment:
      <<: *environment
      TRIPTYCH_API_KEY: ${TRIPTYCH_API_KEY:-}
      TRIPTYCH_NO_API_KEY: ${TRIPTYCH_NO_API_KEY:-}
      # Paths in these are the container's, such as within /models.
      TRIPTYCH_API_KEYS: ${TRIPTYCH_API_KEYS:-}
      TRIPTYCH_LORA_MODULES: ${TRIPTYCH_LORA_MODULES:-}
      TRIPTYCH_ALLOWED_LORA_PATH: ${TRIPTYCH_ALLOWED_LORA_PATH:-}
      TRIPTYCH_PUBLISHED_HOST: ${PUBLISH_HOST:-127.0.0.1}
      TRIPTYCH_ALLOWED_HOSTS: ${TRIPTYCH_ALLOWED_HOSTS:-}
      TRIPTYCH_ALLOWED_ORIGINS: ${TRIPTYCH_ALLOWED_ORIGINS:-}
      TRIPTYCH_ALLOWED_MEDIA_DOMAINS: ${TRIPTYCH_ALLOWED_MEDIA_DOMAINS:-}
      TRIPTYCH_GATEWAY_WORKERS: ${TRIPTYCH_GATEWAY_WORKERS:-1}
      TRIPTYCH_ENCODER_ADDRESSES: encoder:50061
      TRIPTYCH_PREFILL_ADDRESSES: prefill:50062
      TRIPTYCH_DECODE_ADDRESSES: decode:50063
    # So that it stops first, and drains while the workers still run.
    depends_on: [encoder, prefill, decode]
    # Open these to the network with PUBLISH_HOST, which also makes the gateway demand a key.
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${HTTP_PORT:-8000}:8000
      - ${PUBLISH_HOST:-127.0.0.1}:${GRPC_PORT:-50051}:50051
    healthcheck:
      <<: *healthcheck
      test: [CMD, triptych, health, "127.0.0.1:50051"]

  encoder:
    <<: *worker
    build:
      <<: *worker-build
      target: worker
    command: [encoder]
    environment:
      <<: *worker-environment
      TRIPTYCH_DEVICE: ${ENCODER_DEVICE:-cuda:0}
    ports: ["127.0.0.1:50100-50109:50061"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, triptych, health, "127.0.0.1:50061"]

  prefill:
    <<: *worker
    image: triptych-sglang
    command: [prefill]
    environment:
      <<: *language-environment
      TRIPTYCH_SGLANG_ARG: ${PREFILL_SGLANG_ARGS:-}
      TRIPTYCH_DEVICE: ${PREFILL_DEVICE:-cuda:1}
      TRIPTYCH_KV_MEMORY_FRACTION: ${PREFILL_KV_FRACTION:-}
    ports: ["127.0.0.1:50110-50119:50062"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, triptych, health, "127.0.0.1:50062"]

  decode:
    <<: *worker
    image: triptych-sglang
    # For prefill too: builds of one tag at once can collide, and each topology has this service.
    build:
      <<: *worker-build
      target: sglang
    command: [decode]
    environment:
      <<: *language-environment
      TRIPTYCH_SGLANG_ARG: ${DECODE_SGLANG_ARGS:-}
      TRIPTYCH_DEVICE: ${DECODE_DEVICE:-cuda:2}
      TRIPTYCH_KV_MEMORY_FRACTION: ${DECODE_KV_FRACTION:-}
    ports: ["127.0.0.1:50120-50129:50063"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, triptych, health, "127.0.0.1:50063"]

  # Owns the workers' PID and IPC namespaces. If a worker did, its restart would kill the others.
  # At boot Docker may start a worker before it; deploy/compose/triptych.service sees to that.
  anchor:
    image: busybox:1.37
    command: [sleep, infinity]
    init: true
    user: "10001"
    ipc: shareable
    shm_size: 2gb
    network_mode: none
    restart: unless-stopped

  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    command: [--memory.max-traces=20000]
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    environment:
      TRIPTYCH_API_KEY: ${TRIPTYCH_API_KEY:-none}
    # Prometheus reads a key from a file, and never from a variable.
    working_dir: /etc/prometheus
    entrypoint: [sh, -c, 'printenv TRIPTYCH_API_KEY > api-key && exec prometheus "$$@"', sh]
    command: [--config.file=prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./deploy/monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/triptych.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
  claims:
  secrets:
  kernels:
