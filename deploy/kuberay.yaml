# Untested: this manifest has never been applied.
# Needs KubeRay 1.6 or later, and the image of deploy/Dockerfile on the nodes or in your registry.
# The head serves HTTP, and each worker holds one prefill stage of four ranks.
#
# The operator mounts memory at /dev/shm and probes Ray itself. Add no readiness probe of /health:
# the job is submitted only once the head is ready, so the server would never start.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: flipserve
spec:
  entrypoint: >-
    launch_server --model Qwen/Qwen3.5-27B --pp 3 --tp 4 --ray-address auto --host 0.0.0.0
  rayClusterSpec:
    rayVersion: 2.61.0 # the image's
    authOptions:
      mode: token # which this Ray demands; the operator makes one, and gives it to every pod
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no rank runs here
      template:
        metadata:
          labels: {app: flipserve}
        spec:
          containers:
            - name: head
              image: flipserve:0.2.0
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: stages
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: flipserve:0.2.0
                resources:
                  limits: {cpu: 16, memory: 96Gi, nvidia.com/gpu: 4}
---
apiVersion: v1
kind: Service
metadata:
  name: flipserve
spec:
  selector: {app: flipserve}
  ports:
    - port: 30000
