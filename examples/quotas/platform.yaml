# One reservation of 16 GPUs, shared by two teams and by batch work.
#
#   earmark plan -f examples/quotas
#   earmark simulate -f examples/quotas --demand examples/quotas/demand.csv
#
#   earmark up --cloud examples/cloud.yaml
#   earmark kubectl apply -f examples/quotas/platform.yaml -f examples/quotas/models.yaml
#   earmark kubectl --context ohio apply -f examples/quotas/batch.yaml
apiVersion: earmark.dev/v1alpha1
kind: CapacityQuota
metadata: {name: search}
spec:
  namespaces: [search]
  guaranteed: [{reservation: h100-yearly, gpus: 8}]
---
apiVersion: earmark.dev/v1alpha1
kind: CapacityQuota
metadata: {name: support}
spec:
  namespaces: [support]
  guaranteed: [{reservation: h100-yearly, gpus: 8}]
  limits: {gpus: 12, hourlyCost: "30"}
  maxPriority: 100
---
apiVersion: earmark.dev/v1alpha1
kind: CapacityQuota
metadata: {name: batch}
spec:
  namespaces: [batch]
  maxPriority: -1 # All of its pods are backfill.
---
apiVersion: modelplane.ai/v1alpha1
kind: CapacityReservation
metadata: {name: h100-yearly}
spec: {provider: EKS, eks: {region: us-east-2, type: OnDemand, id: cr-0a11111111111111a}}
# The controller fills this in. It is written out for `plan`.
status: {state: Active, instanceType: p5.48xlarge, zone: us-east-2a, total: 2, available: 2}
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceClass
metadata: {name: h100}
spec:
  provisioning:
    provider: EKS
    eks: {instanceType: p5.48xlarge, diskSizeGb: 500, accelerator: {type: nvidia-h100, count: 8}}
  devices:
  - {name: gpu, driver: gpu.nvidia.com, deviceClassName: gpu.nvidia.com, count: 8, capacity: {memory: {value: 81559Mi}}}
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: p5.48xlarge}
spec: {price: "55.04", capacity: {cpu: "192", memory: 2048Gi}}
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceCluster
metadata: {name: ohio}
spec:
  cluster: {source: EKS, eks: {region: us-east-2}}
  nodePools:
  - name: h100
    className: h100
    maxNodeCount: 4
    capacityTypes: [reserved, on-demand]
    reservationSelectorTerms: [{name: h100-yearly}]
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceGateway
metadata: {name: public}
spec: {clusterName: ohio}
