# OpenAI's chat API, from a model that is small enough for a laptop.
# serve deploy deployments/chat.yaml: see docs/deployment.md.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}  # Serve's own default is 0.0.0.0
applications:
  - name: cosmos-ray
    import_path: cosmos_ray.serving.app:build
    args:
      app:
        output_dir: ~/outputs/serve  # on the head, or s3://
      models:
        smollm2:
          setup:
            checkpoint_path: HuggingFaceTB/SmolLM2-135M-Instruct
          # With a run's folder or s3:// path as checkpoint_path, this swaps in each new export:
          # watch: true
