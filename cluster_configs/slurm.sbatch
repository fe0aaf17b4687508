#!/bin/bash
# Starts Ray on the allocation and trains. Near the time limit it saves and requeues itself.
# Submit it with cosmos_ray's environment active, from a folder that every node shares:
#
#   sbatch cluster_configs/slurm.sbatch [RECIPE key=value ...]
#
#SBATCH --job-name=cosmos-ray
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# "B:" signals this script alone, so Ray lives on while the run saves.
#SBATCH --signal=B:USR1@900
set -euo pipefail

if (($# == 0)); then
  set -- grpo/gsm8k "trainer.workers=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
    cluster.device=cuda
fi

mkdir -p "$HOME/.cache"
private=$(mktemp -d "$HOME/.cache/cosmos-ray-slurm.XXXXXX")  # every node reads the token here
steps=()
clean_up() {
  kill "${steps[@]}" 2>/dev/null || true
  wait
  rm -rf "$private"
}
trap clean_up EXIT

od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$private/token"
unset RAY_AUTH_TOKEN  # it would win over the file
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$private/token RAY_USAGE_STATS_ENABLED=0

# Without this file in its HOME, Ray's head asks the cloud metadata service where it runs.
# The links keep your caches and credentials in reach of the head's actors.
mkdir "$private/home"
ln -s "$HOME"/.[!.]* "$private/home"
echo '{}' >"$private/home/ray_bootstrap_config.yaml"

start_on() {
  srun --nodes=1 --ntasks=1 --cpu-bind=none --nodelist="$1" "${@:2}" &
  steps+=($!)
}

wait_until() {
  local deadline=$((SECONDS + 300))
  until timeout 60 "$@" >"$private/wait.log" 2>&1; do
    if ((SECONDS > deadline)) || ! kill -0 "${steps[0]}" 2>/dev/null; then
      echo "Ray did not start on every node." | cat - "$private/wait.log" >&2
      exit 1
    fi
    sleep 2
  done
}

head=$SLURMD_NODENAME  # the driver runs here, beside the head
address=$head:6379
start_on "$head" env HOME="$private/home" ray start --head --block --port=6379 \
  --dashboard-host=127.0.0.1 --num-gpus="$SLURM_GPUS_ON_NODE" --temp-dir="/tmp/ray-$SLURM_JOB_ID"
wait_until ray health-check --address="$address"
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  if [[ $node != "$head" ]]; then
    start_on "$node" ray start --block --address="$address" --num-gpus="$SLURM_GPUS_ON_NODE"
  fi
done

# A node that cannot join should fail the job now, not leave the run waiting for it.
export RAY_ADDRESS=$address
wait_until python -c "import ray; ray.init(); assert len(ray.nodes()) >= $SLURM_JOB_NUM_NODES"
echo "Dashboard: ssh -L 8265:127.0.0.1:8265 $head (its token is in $RAY_AUTH_TOKEN_PATH)"

python -m cosmos_ray train "$@" &
driver=$!
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$driver" || true' USR1
trap 'kill -TERM "$driver" || true' TERM

# A trap ends `wait` early, while the driver is still saving.
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
status=0
wait "$driver" || status=$?

# 138: the signal ended a driver that had nothing to save, as it started or exported.
if $out_of_time && ((status == 0 || status == 138)); then
  scontrol requeue "$SLURM_JOB_ID"
else
  exit "$status"
fi
