# Two generators behind the Service cosmos3-serve-svc. Replicas and GPU workers scale from zero.
# Set the image and BUCKET, and create the Secrets first: see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: cosmos3
spec:
  serveConfigV2: |
    proxy_location: EveryNode  # KubeRay's readiness probe asks each worker's own proxy
    http_options: {host: 0.0.0.0, port: 8000}  # the Secret cosmos-ray-serve holds the token
    applications:
      - name: cosmos-ray
        import_path: cosmos_ray.serving.app:build
        args:
          app:
            output_dir: s3://BUCKET/serve  # an upgrade replaces the head, and its disk
            device: cuda  # auto would choose the CPU, since no GPU has joined yet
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
  rayClusterDeletionDelaySeconds: 600  # after an upgrade, the old cluster finishes its videos
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: cosmos-ray-token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300  # a replica that starts again finds its model still cached
    headGroupSpec:
      serviceType: ClusterIP  # the dashboard runs code: reach it by port-forward only
      rayStartParams:
        num-cpus: "0"  # keeps the models off the head
        num-gpus: "0"  # a CUDA image can see cards that its pod did not ask for
        object-store-memory: "4000000000"
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: ray
              image: &image cosmos-ray:0.1.0
              envFrom: &keys  # not in serveConfigV2, which Ray logs and displays
                - secretRef: {name: cosmos-ray-serve}  # Serve may build the app on any node
                - secretRef: {name: cosmos-ray-s3}
                - secretRef: {name: cosmos-ray-hub, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &serve {name: serve, containerPort: 8000}
                - &metrics {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "4", memory: 32Gi}  # uploads and results pass through here
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
                - {name: cache, mountPath: /home/ray/.cache}
          volumes: &volumes
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
            - {name: cache, emptyDir: {}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8  # one for each replica of a model
        rayStartParams:
          object-store-memory: "4000000000"
        template:
          spec:
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                envFrom: *keys
                ports: [*serve, *metrics]
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
