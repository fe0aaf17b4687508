# Two generators behind one address. A request chooses one by `model`; the default is the first.
# serve deploy deployments/generate.yaml: see docs/deployment.md.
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
        Cosmos3-Nano:
          setup:
            checkpoint_path: Cosmos3-Nano
            guardrails: false  # true needs the guardrail extra: see docs/guardrails.md
          endpoints: [generate]  # add chat for its reasoner
          autoscaling_config: {min_replicas: 0, max_replicas: 4}
        Cosmos3-Edge:
          setup:
            checkpoint_path: Cosmos3-Edge
            guardrails: false
          endpoints: [generate]
          autoscaling_config: {min_replicas: 0, max_replicas: 4}
