# For a Prometheus inside Kubernetes that may get, list and watch pods. See docs/monitoring.md.
global:
  scrape_interval: 10s

scrape_configs:
  - job_name: kuberay
    authorization:  # mount the Secret cosmos-ray-token at /etc/prometheus/ray
      credentials_file: /etc/prometheus/ray/auth_token
    kubernetes_sd_configs:
      - role: pod
        namespaces:  # every target is sent the token, so keep to your own
          names: [default]
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_ray_io_is_ray_node
          - __meta_kubernetes_pod_container_port_name
        regex: yes;metrics
      - source_labels: [__meta_kubernetes_pod_label_ray_io_cluster]
        target_label: ray_io_cluster
