# Trains on a Ray cluster that KubeRay starts for the job. Replace the two names in capitals.
# See docs/clusters.md#kuberay.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: freewheel}
spec:
  entrypoint: freewheel train cluster-moe cluster.wait=900 run.dir=/shared/runs/first
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_IMAGE   # Freewheel, ray[default], and the server in its own environment
              # KubeRay runs this before `ray start`. Without the file, the head probes cloud metadata addresses.
              args: ["echo '{}' > ~/ray_bootstrap_config.yaml"]
              env: &env
                - {name: HF_HOME, value: /shared/hub}
                - {name: FREEWHEEL_CACHE, value: /shared/cache}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "disabled://"}
              volumeMounts: &mounts [{name: shared, mountPath: /shared}, {name: shm, mountPath: /dev/shm}]
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: YOUR_READ_WRITE_MANY_CLAIM}}
            - {name: shm, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources: {limits: {nvidia.com/gpu: 8, cpu: 64}}
            volumes: *volumes
