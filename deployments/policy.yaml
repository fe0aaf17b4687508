# A robot policy, for OpenPI's client at ws://127.0.0.1:8000/policies/droid.
# serve deploy deployments/policy.yaml: see docs/deployment.md.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}  # Serve's own default is 0.0.0.0
applications:
  - name: cosmos-ray
    import_path: cosmos_ray.serving.app:build
    args:
      app:
        output_dir: ~/outputs/serve  # on the head, or s3://
        device: cuda  # auto would choose the CPU while no GPU has joined
      models:
        droid:
          setup:
            checkpoint_path: nvidia/Cosmos3-Nano-Policy-DROID
          policy: {preset: droid}
          autoscaling_config: {min_replicas: 1, max_replicas: 2}  # a robot cannot wait for a load
