# The image of rayjob.yaml and cluster.yaml. From the checkout's root:
#   docker build -f launch/Dockerfile -t REGISTRY/dist-iova:0.3.0 .
# Ray's image has what its autoscalers need. The CPU one is enough, because torch's wheels bring the CUDA libraries.
ARG RAY_VERSION=2.61.0
FROM rayproject/ray:${RAY_VERSION}-py314-cpu

# Triton compiles its launchers at run time.
USER root
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
USER 1000

ARG RAY_VERSION
ARG TORCH_VERSION=2.16.0

# The dependencies come first, so that a change of code does not fetch them again.
COPY --chown=1000 pyproject.toml /tmp/
RUN python -c 'import tomllib; print(*tomllib.load(open("/tmp/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > /tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt "ray==$RAY_VERSION" "torch==$TORCH_VERSION"

COPY --chown=1000 . /home/ray/dist-iova
RUN pip install --no-cache-dir --no-deps /home/ray/dist-iova

# GKE mounts the host's driver under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
CMD ["dist-iova", "--help"]
