# Untested: this image has never been built.
#   docker build -f deploy/Dockerfile -t flipserve:0.2.0 .
#   docker run --gpus all --init --shm-size 2g --ulimit memlock=-1 --stop-timeout 40 \
#       --health-cmd 'wget -qO- localhost:30000/health' --health-start-period 30m \
#       -p 127.0.0.1:30000:30000 -v models:/models flipserve:0.2.0 \
#       launch_server --model Qwen/Qwen3-0.6B --pp 2 --host 0.0.0.0
FROM python:3.11-slim

# Triton compiles its launchers with gcc, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml constraints.txt README.md _flipserve_entry.py ./
COPY flipserve flipserve
COPY launcher launcher
COPY runtime runtime
# KubeRay submits jobs through Ray's dashboard, which is in ray[default].
RUN pip install --no-cache-dir --constraint constraints.txt '.[ray]' 'ray[default]'

# Compiled kernels and tuned tilings stay in the volume, beside the models.
ENV HF_HOME=/models XDG_CACHE_HOME=/models/cache TRITON_CACHE_DIR=/models/cache/triton \
    RAY_USAGE_STATS_ENABLED=0
EXPOSE 30000
CMD ["launch_server", "--help"]
