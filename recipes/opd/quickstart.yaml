# @package _global_
defaults:
  - /model: smollm2-135m
  - /data: sums
  - _self_

about:
  purpose: SmolLM2-135M-Instruct learns to answer sums as SmolLM2-360M-Instruct does.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Read what it wrote:  RUN/samples.jsonl"
    - "Chat with it:        cosmos-ray serve --checkpoint-path RUN"
    - "Try forward KL:      cosmos-ray train opd/quickstart rl.jsd_beta=0 job.name=forward_kl"

algorithm: opd

teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct

rollout:
  max_tokens: 20

rl:
  max_steps: 12
  batch_per_replica: 16
  reward: last_number  # only watched: the loss is the divergence from the teacher
  optimizer:
    lr: 3.0e-5
  validation:
    enabled: true
    before_training: true
    every_steps: 6
