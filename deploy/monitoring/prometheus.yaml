global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: gateway
    static_configs:
      - targets: ["gateway:8000"]
    authorization: &key
      type: Bearer # older releases of Prometheus have no default here
      # Compose writes TRIPTYCH_API_KEY to this file inside the container. The one in the
      # repository is a placeholder, which a gateway without a key ignores.
      credentials_file: api-key
  - job_name: workers
    http_sd_configs:
      - url: http://gateway:8000/metrics/targets
        refresh_interval: 10s
        authorization: *key
