# For a Prometheus on Ray's head node. See docs/monitoring.md.
global:
  scrape_interval: 10s

scrape_configs:
  - job_name: ray
    authorization:  # with token authentication on, Ray's metrics need the token too
      credentials_file: /etc/prometheus/ray/auth_token
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
        # The file is a link into Ray's session folder, where Prometheus does not watch for changes.
        refresh_interval: 5s
