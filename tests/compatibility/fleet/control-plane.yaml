# Every release in test_upgrade.py must accept these manifests, so they use only what the first release has.
apiVersion: modelplane.ai/v1alpha1
kind: CapacityReservation
metadata: {name: full}
spec: {provider: EKS, eks: {region: us-east-1, type: OnDemand, id: cr-0a}}
---
apiVersion: modelplane.ai/v1alpha1
kind: CapacityReservation
metadata: {name: idle}
spec: {provider: EKS, eks: {region: us-east-1, type: OnDemand, id: cr-0b}}
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: small}
spec: {price: "1"}
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: unwanted}
spec: {price: "5"}
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: c5.large}
spec: {price: "0.1", capacity: {cpu: 2, memory: 4Gi}}
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceClass
metadata: {name: small}
spec:
  provisioning:
    provider: EKS
    eks: {instanceType: small, accelerator: {type: gpu, count: 1}}
  devices:
  - {name: gpu, driver: gpu.nvidia.com, deviceClassName: gpu.nvidia.com, capacity: {memory: {value: 24Gi}}}
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceCluster
metadata: {name: east}
spec:
  cluster: {source: EKS, eks: {region: us-east-1}}
  nodePools:
  - name: gpus
    className: small
    maxNodeCount: 10
    capacityTypes: [reserved, on-demand]
    reservationSelectorTerms: [{tags: {purpose: inference}}]
  - name: cpus
    maxNodeCount: 10
    requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [c5.large]}]
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceGateway
metadata: {name: public}
spec: {clusterName: east}
---
apiVersion: v1
kind: Namespace
metadata: {name: team}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: model, namespace: team}
spec:
  replicas: 3
  template:
    spec:
      engines:
      - name: main
        members:
        - nodeSelector:
            devices: [{name: gpu, selectors: [{cel: 'device.driver == "gpu.nvidia.com"'}]}]
          template:
            spec:
              containers: [{name: engine, image: "engine:single", args: [--model, model]}]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: gang, namespace: team}
spec:
  replicas: 1
  template:
    spec:
      engines:
      - name: main
        members:
        - role: Leader
          nodeSelector: &one-gpu
            devices: [{name: gpu, selectors: [{cel: 'device.driver == "gpu.nvidia.com"'}]}]
          template: &engine
            spec:
              containers: [{name: engine, image: "engine:gang"}]
        - {role: Worker, worker: {nodes: 1}, nodeSelector: *one-gpu, template: *engine}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: model, namespace: team}
spec:
  endpoints: [{selector: {matchLabels: {modelplane.ai/deployment: model}}}]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: gang, namespace: team}
spec:
  endpoints: [{selector: {matchLabels: {modelplane.ai/deployment: gang}}}]
