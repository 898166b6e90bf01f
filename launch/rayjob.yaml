# Trains on 4 to 8 GPUs under KubeRay 1.6 or later. Replace REGISTRY and BUCKET; docs/launching.md makes the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-iova
spec:
  entrypoint: >-
    python -m dist_iova train s3://BUCKET/data --out s3://BUCKET/run --resume --workers 4:8 train.device=cuda
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "240"
  backoffLimit: 2 # a lost head ends the job; the next cluster resumes it
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # as in the Dockerfile
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps workers off the head
      template:
        spec:
          containers:
            - name: head
              image: &image REGISTRY/dist-iova:0.3.0
              envFrom: &keys
                - secretRef:
                    name: dist-iova
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        # These start beside the head. The job asks for the rest.
        replicas: 4
        minReplicas: 4
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: worker
                image: *image
                envFrom: *keys
                resources:
                  requests: { cpu: "4", memory: 24Gi, nvidia.com/gpu: 1 }
                  limits: { cpu: "4", memory: 24Gi, nvidia.com/gpu: 1 }
