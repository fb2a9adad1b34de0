# kubectl apply -f simulations/cluster/rayjob.yaml
#
# Before that, install the KubeRay operator (1.5.1 or later), and build and name the image of the
# Dockerfile here. Nothing is exposed outside Kubernetes. Inside it, Ray asks for a token that the
# operator makes, and the policy admits only this job's pods and the operator. The policy needs a
# network plugin that enforces it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fedrobust
spec:
  entrypoint: python /app/emnist.py --data femnist --seed 1 2 3 --out /results/emnist --resume
  submissionMode: HTTPMode
  backoffLimit: 2  # each retry resumes from the checkpoints
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 3600  # the pods, and with them the logs, stay for an hour
  rayClusterSpec:
    rayVersion: "2.55.1"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # it runs the server, and leaves training to the workers
      template:
        metadata: &ours
          labels: {fedrobust-job: fedrobust}
        spec:
          automountServiceAccountToken: false
          securityContext: {fsGroup: 1000}
          containers:
            - name: head
              image: &image YOUR_REGISTRY/fedrobust:latest
              env:
                - &no-statistics {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - &no-report {name: RAY_USAGE_STATS_REPORT_URL, value: "disabled:"}
                - {name: FEDROBUST_CACHE, value: /results/cache}  # a retry downloads nothing
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: fedrobust-results}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *ours
          spec:
            automountServiceAccountToken: false
            containers:
              - name: worker
                image: *image
                env: [*no-statistics, *no-report]
                resources:
                  limits: {cpu: "6", memory: 12Gi}  # add nvidia.com/gpu to train on GPUs
---
# It belongs to no job, so it is still there when the job and its cluster are gone.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedrobust-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fedrobust
spec:
  podSelector: &job
    matchLabels: {fedrobust-job: fedrobust}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
