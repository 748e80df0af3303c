# What ML teams declare.
apiVersion: v1
kind: Namespace
metadata: {name: assistant}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: qwen-72b, namespace: assistant}
spec:
  replicas: 5
  template:
    spec:
      engines:
      - name: main
        members:
        - nodeSelector:
            devices:
            - name: gpu
              count: 4
              selectors:
              - cel: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("70Gi")) >= 0
          template:
            spec:
              containers:
              - name: engine
                image: vllm/vllm-openai:v0.23.0
                args: [Qwen/Qwen2.5-72B-Instruct, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME), --tensor-parallel-size=4]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: qwen-72b, namespace: assistant}
spec:
  endpoints:
  - selector: {matchLabels: {modelplane.ai/deployment: qwen-72b}}
---
apiVersion: v1
kind: Namespace
metadata: {name: coding}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: qwen-coder, namespace: coding}
spec:
  replicas: 4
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
                args: [Qwen/Qwen2.5-Coder-32B-Instruct, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME), --tensor-parallel-size=2]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: qwen-coder, namespace: coding}
spec:
  endpoints:
  - selector: {matchLabels: {modelplane.ai/deployment: qwen-coder}}
---
apiVersion: v1
kind: Namespace
metadata: {name: search}
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelDeployment
metadata: {name: reranker, namespace: search}
spec:
  replicas: 6
  template:
    spec:
      engines:
      - name: main
        members:
        - nodeSelector:
            devices:
            - name: gpu
              count: 1
              selectors:
              - cel: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("16Gi")) >= 0
          template:
            spec:
              containers:
              - name: engine
                image: vllm/vllm-openai:v0.23.0
                args: [BAAI/bge-reranker-v2-m3, --served-model-name=$(MODELPLANE_SERVED_MODEL_NAME), --tensor-parallel-size=1]
---
apiVersion: modelplane.ai/v1alpha1
kind: ModelService
metadata: {name: reranker, namespace: search}
spec:
  endpoints:
  - selector: {matchLabels: {modelplane.ai/deployment: reranker}}
