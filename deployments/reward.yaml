# A built-in reward, for training's `http` reward at http://127.0.0.1:8000/rewards/math.
# serve deploy deployments/reward.yaml: see docs/deployment.md.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}  # Serve's own default is 0.0.0.0
applications:
  - name: cosmos-ray
    import_path: cosmos_ray.serving.app:build
    args:
      app:
        output_dir: ~/outputs/serve  # on the head, or s3://
      models:
        math:
          reward: math  # whatever rl.reward takes: see docs/rewards.md
          cpus: 1
          autoscaling_config: {min_replicas: 1, max_replicas: 4}
