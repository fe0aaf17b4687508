# A standing cluster that takes `ray job submit`. Its workers scale from zero.
# Set the image, and create the Secrets first: see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cosmos-ray
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: cosmos-ray-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300  # a run that is resubmitted finds its models still cached
  headGroupSpec:
    serviceType: ClusterIP  # the dashboard runs code: reach it by port-forward only
    rayStartParams:
      num-cpus: "0"  # keeps all but the driver and the controller off the head
      num-gpus: "0"  # a CUDA image can see cards that its pod did not ask for
      object-store-memory: "4000000000"
    template:
      spec:
        terminationGracePeriodSeconds: &grace 600  # one step and one checkpoint
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
        containers:
          - name: ray
            image: &image cosmos-ray:0.1.0
            envFrom: &keys  # not in a runtime environment, which Ray logs and displays
              - secretRef: {name: cosmos-ray-s3}
              - secretRef: {name: cosmos-ray-hub, optional: true}
              - secretRef: {name: cosmos-ray-wandb, optional: true}
            lifecycle: &save
              preStop:  # has the container's environment, where KubeRay puts the token
                exec:
                  command: [cosmos-ray, save]
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - &metrics {name: metrics, containerPort: 8080}
            resources:
              limits: {cpu: "4", memory: 32Gi}  # the export is assembled here
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
              - {name: cache, mountPath: /home/ray/.cache}
        volumes:
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
          - &cache {name: cache, emptyDir: {}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        object-store-memory: "32000000000"
      template:
        spec:
          terminationGracePeriodSeconds: *grace
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              envFrom: *keys
              lifecycle: *save
              ports: [*metrics]
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
              volumeMounts: *mounts
          volumes:
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 64Gi}}  # NCCL uses it too
            - *cache
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        num-gpus: "0"
        object-store-memory: "4000000000"
      template:
        spec:
          terminationGracePeriodSeconds: *grace
          securityContext: *user
          containers:
            - name: ray
              image: *image
              envFrom: *keys
              lifecycle: *save
              ports: [*metrics]
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: *mounts
          volumes:
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
            - *cache
