# Search uses half of its guarantee, and support borrows two of the idle GPUs.
# Search takes them back when its load rises, as in the made-up demand.csv, or when its minReplicas is raised to 4.
apiVersion: v1
kind: Namespace
metadata: {name: search}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: ranker, namespace: search}
spec:
  autoscaling: {minReplicas: 2, maxReplicas: 4, targetConcurrency: 16}
  template:
    spec:
      engines:
      - name: main
        members:
        - nodeSelector:
            devices:
            - name: gpu
              count: 2
              selectors:
              - cel: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("70Gi")) >= 0
          template:
            spec:
              containers:
              - name: engine
                image: vllm/vllm-openai:v0.23.0
                args: [Qwen/Qwen2.5-32B-Instruct, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME), --tensor-parallel-size=2]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: ranker, namespace: search}
spec:
  endpoints:
  - selector: {matchLabels: {modelplane.ai/deployment: ranker}}
---
apiVersion: v1
kind: Namespace
metadata: {name: support}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: chat, namespace: support}
spec:
  replicas: 5
  template:
    spec:
      placement: {priority: 1000}
      engines:
      - name: main
        members:
        - nodeSelector:
            devices:
            - name: gpu
              count: 2
              selectors:
              - cel: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("70Gi")) >= 0
          template:
            spec:
              containers:
              - name: engine
                image: vllm/vllm-openai:v0.23.0
                args: [Qwen/Qwen2.5-32B-Instruct, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME), --tensor-parallel-size=2]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: chat, namespace: support}
spec:
  endpoints:
  - selector: {matchLabels: {modelplane.ai/deployment: chat}}
