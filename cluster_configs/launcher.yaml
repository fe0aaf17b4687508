# For `ray up`, on machines of your own that have SSH, rsync, Docker and NVIDIA's container toolkit.
# Set the addresses, the user and the image. With `ray dashboard` forwarding the port, run:
#
#   ray job submit --address http://127.0.0.1:8265 \
#     --runtime-env-json '{"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "600"}}' -- \
#     python -m cosmos_ray train grpo/gsm8k trainer.workers=16 cluster.device=cuda \
#     job.output_dir=s3://BUCKET/runs/gsm8k
cluster_name: cosmos-ray
auth_mode: token  # `ray up` copies your token to every node, and makes one if you have none

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/cosmos-ray  # copied to the head, which starts the workers

docker:
  image: cosmos-ray:0.1.0
  container_name: cosmos-ray
  run_options:
    - --gpus=all
    - --shm-size=64g
    - --ulimit=nofile=65536:65536
    - --ulimit=memlock=-1  # NCCL pins memory
    - --env-file=/etc/cosmos-ray/keys.env  # on each machine, since the launcher logs its commands

head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --num-gpus=8 --object-store-memory=32000000000
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --num-gpus=8 --object-store-memory=32000000000
