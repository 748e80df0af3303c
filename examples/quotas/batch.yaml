# A Job that fills the reserved GPUs which the models leave idle. These objects belong on the cluster ohio.
apiVersion: v1
kind: Namespace
metadata: {name: batch}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: backfill}
value: -10 # A pod with a negative priority gives its GPUs up to a model.
preemptionPolicy: Never
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: one-gpu, namespace: batch}
spec:
  spec:
    devices:
      requests:
      - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: embed, namespace: batch}
spec:
  parallelism: 3
  completions: 100
  podFailurePolicy: # An eviction does not count as a failure.
    rules:
    - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
  template:
    spec:
      priorityClassName: backfill
      nodeSelector: {karpenter.sh/capacity-type: reserved} # It never rents.
      restartPolicy: Never
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      resourceClaims: [{name: gpu, resourceClaimTemplateName: one-gpu}]
      containers:
      - name: embed
        image: busybox
        command: [sleep, "600"]
        resources:
          requests: {cpu: "1", memory: 1Gi}
          claims: [{name: gpu}]
