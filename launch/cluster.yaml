# An on-demand head and up to 8 spot GPU workers on AWS, for `ray up`. Replace REGISTRY; docs/launching.md has the roles.
cluster_name: dist-iova
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a # gradients that cross zones are slower, and billed
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/dist-iova:0.3.0
  container_name: dist-iova
  run_options: ["--ulimit nofile=65536:65536", "--env AWS_DEFAULT_REGION=us-west-2"]
  worker_run_options: ["--gpus all"]

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # keeps workers off the head
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: { Name: dist-iova-head }
      # Ray's default machine image has too old a driver.
      ImageId: &machine resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      MetadataOptions: { HttpTokens: required }
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200, VolumeType: gp3, Encrypted: true }
  gpu:
    min_workers: 0 # a job asks for what it needs
    max_workers: 8
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: dist-iova-worker }
      ImageId: *machine
      MetadataOptions: { HttpTokens: required }
      BlockDeviceMappings: *disk

initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin REGISTRY

# Left out, these would be Ray's own, which install packages over the image's.
setup_commands: []
head_setup_commands: []

# The dashboard stays on loopback, for `ray dashboard` to forward. Jobs inherit the W&B key from `ray start`.
head_start_ray_commands:
  - ray stop
  - >-
    if key=$(python -c 'import boto3;
    print(boto3.client("ssm").get_parameter(Name="/dist-iova/wandb-api-key", WithDecryption=True)["Parameter"]["Value"])'
    2>/dev/null); then export WANDB_API_KEY="$key"; else echo "Could not read /dist-iova/wandb-api-key: no online W&B."; fi;
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
