# From the repository's root: docker build -f deployments/Dockerfile -t cosmos-ray:0.1.0 .
# The base is an Ubuntu 24.04 image of CUDA 12.8, CUDA 13 or NGC PyTorch: see docs/deployment.md.
ARG BASE_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE_IMAGE}
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]

# EGL and OSMesa draw LIBERO's cameras, with and without a card.
# Triton compiles C at run time. KubeRay's probes may call wget, and `ray up` needs rsync and ssh.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates ffmpeg libegl1 libgl1 libopengl0 libosmesa6 \
        openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir -p /usr/share/glvnd/egl_vendor.d \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json

# vLLM's wheels do not load against NGC's own torch. So the environment is separate, and
# drops NGC's constraints and its library path, which would put that torch's libraries first.
ENV VIRTUAL_ENV=/opt/venv \
    PATH=/opt/venv/bin:${PATH} \
    PIP_CONSTRAINT="" \
    LD_LIBRARY_PATH=/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics,video \
    RAY_USAGE_STATS_ENABLED=0
RUN /usr/bin/python3 -m venv /opt/venv && pip install --no-cache-dir uv

# vLLM's default wheel, and the torchcodec that it brings, link CUDA 13. On CUDA 12, VLLM_WHEEL
# replaces the first, and the second is removed: cosmos_ray decodes video with PyAV.
ARG EXTRAS=ui,vllm,wandb
ARG VLLM_WHEEL=""
WORKDIR /opt/cosmos_ray
COPY pyproject.toml constraints.txt ./
RUN unset UV_CONSTRAINT; \
    case "${CUDA_VERSION}" in \
        13.*) backend=cu130 ;; \
        12.[89]*) backend=cu128 ;; \
        *) echo "The base has CUDA ${CUDA_VERSION}: use 12.8, 12.9 or 13." >&2; exit 1 ;; \
    esac; \
    if [[ $backend == cu128 && $EXTRAS == *vllm* && -z $VLLM_WHEEL ]]; then \
        echo "On CUDA 12, set VLLM_WHEEL to vLLM's +cu129 wheel, or EXTRAS=ui,wandb." >&2; exit 1; \
    fi; \
    install=(uv pip install --python /opt/venv --no-cache --compile-bytecode -c constraints.txt); \
    audio=torchaudio==$(sed -n 's/^torch==//p' constraints.txt); \
    "${install[@]}" --torch-backend "$backend" torch torchvision "$audio"; \
    "${install[@]}" -r pyproject.toml --extra "$EXTRAS" ${VLLM_WHEEL:+"vllm @ $VLLM_WHEEL"}; \
    if [[ $EXTRAS == *groot* ]]; then "${install[@]}" --no-deps lerobot; fi; \
    if [[ $backend == cu128 ]]; then uv pip uninstall --python /opt/venv torchcodec; fi

# The second install must not have swapped torch for another CUDA's.
RUN python -c "import torch; assert torch.version.cuda[:2] == '${CUDA_VERSION:0:2}'"

COPY README.md LICENSE ./
COPY recipes recipes
COPY cosmos_ray cosmos_ray
RUN pip install --no-cache-dir --no-deps .

# KubeRay and `ray up` may start Ray in a login shell, which can reset PATH.
RUN echo 'export PATH=/opt/venv/bin:$PATH' > /etc/profile.d/cosmos-ray.sh \
    && if id ubuntu; then userdel --remove ubuntu; fi \
    && useradd --create-home --uid 1000 --shell /bin/bash ray
USER 1000
WORKDIR /home/ray
# Without this file, Ray's head asks the cloud metadata service where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml \
    && bash -lc 'ray --version && cosmos-ray train grpo/gsm8k --dry-run --config-only'
CMD ["bash"]
