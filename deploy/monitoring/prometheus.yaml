global:
  scrape_interval: 5s

scrape_configs:
  - job_name: gateway
    static_configs:
      - targets: ["gateway:8000"]
  - job_name: workers
    http_sd_configs:
      - url: http://gateway:8000/metrics/targets
        refresh_interval: 10s
