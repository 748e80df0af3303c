# Two Capacity Blocks that overlap by a day, a large model that fits only those, and a small one that can rent.
apiVersion: modelplane.ai/v1alpha1
kind: InferenceClass
metadata: {name: h200}
spec:
  provisioning:
    provider: EKS
    eks: {instanceType: p5en.48xlarge, diskSizeGb: 1000, accelerator: {type: nvidia-h200, count: 8}}
  devices:
  - {name: gpu, driver: gpu.nvidia.com, deviceClassName: gpu.nvidia.com, count: 8, capacity: {memory: {value: 140Gi}}}
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceClass
metadata: {name: l40s}
spec:
  provisioning:
    provider: EKS
    eks: {instanceType: g6e.xlarge, accelerator: {type: nvidia-l40s, count: 1}}
  devices:
  - {name: gpu, driver: gpu.nvidia.com, deviceClassName: gpu.nvidia.com, count: 1, capacity: {memory: {value: 44Gi}}}
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: g6e.xlarge}
spec: {price: "1.86"}
---
apiVersion: modelplane.ai/v1alpha1
kind: CapacityReservation
metadata: {name: week-9}
spec: {provider: EKS, eks: {region: us-east-2, type: CapacityBlock, id: cr-0c33333333333333c}}
status:
  state: Active
  instanceType: p5en.48xlarge
  zone: us-east-2a
  total: 1
  available: 1
  startTime: "2027-02-25T11:30:00Z"
  endTime: "2027-03-04T11:30:00Z"
---
apiVersion: modelplane.ai/v1alpha1
kind: CapacityReservation
metadata: {name: week-10}
spec: {provider: EKS, eks: {region: us-east-2, type: CapacityBlock, id: cr-0d44444444444444d}}
status:
  state: Scheduled
  instanceType: p5en.48xlarge
  zone: us-east-2a
  total: 1
  available: 0
  startTime: "2027-03-03T11:30:00Z"
  endTime: "2027-03-10T11:30:00Z"
---
apiVersion: modelplane.ai/v1alpha1
kind: InferenceCluster
metadata: {name: ohio}
spec:
  cluster: {source: EKS, eks: {region: us-east-2}}
  nodePools:
  - name: h200
    className: h200
    maxNodeCount: 2
    capacityTypes: [reserved]
    reservationSelectorTerms: [{name: week-9}, {name: week-10}]
  - {name: l40s, className: l40s, maxNodeCount: 2}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: large, namespace: chat}
spec:
  replicas: 1
  template:
    spec:
      placement: {priority: 100}
      engines:
      - name: main
        members:
        - nodeSelector:
            devices:
            - name: gpu
              count: 8
              selectors:
              - cel: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("130Gi")) >= 0
          template:
            spec:
              containers:
              - name: engine
                image: vllm/vllm-openai:v0.23.0
                args: [deepseek-ai/DeepSeek-V3, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME), --tensor-parallel-size=8]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: small, namespace: chat}
spec:
  replicas: 1
  template:
    spec:
      engines:
      - name: main
        members:
        - nodeSelector:
            devices:
            - name: gpu
              selectors:
              - cel: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("40Gi")) >= 0
          template:
            spec:
              containers:
              - name: engine
                image: vllm/vllm-openai:v0.23.0
                args: [Qwen/Qwen2.5-14B-Instruct, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME)]
