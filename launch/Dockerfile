# The image of rayjob.yaml and cluster.yaml. From the checkout's root:
#   docker build -f launch/Dockerfile -t REGISTRY/dist-iova:0.2.0 .
# torch's wheels bring the CUDA libraries, and this base has the Python headers that Triton needs.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers at run time. Ray's cluster launcher needs ssh and rsync.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

ARG RAY_VERSION=2.61.0
ARG TORCH_VERSION=2.13.0
WORKDIR /src

# The dependencies come first, so that a change of code does not fetch them again. boto3 is for Ray's AWS autoscaler.
COPY pyproject.toml ./
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
    && pip install --no-cache-dir --requirement requirements.txt "ray==$RAY_VERSION" "torch==$TORCH_VERSION" "boto3==1.*"

COPY . ./
# 1000 is also the owner of the files that the cluster launcher mounts from an Ubuntu host.
RUN pip install --no-cache-dir --no-deps . && useradd --create-home --uid 1000 iova

USER 1000
WORKDIR /home/iova
ENV HOME=/home/iova NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
CMD ["dist-iova", "--help"]
