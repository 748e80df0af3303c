# A few of the types that this saves: earmark catalog --cloud aws --region us-east-1
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata:
  name: g6e.12xlarge
  annotations:
    earmark.dev/from-catalogue: 'true'
spec:
  capacity:
    cpu: 47810m
    memory: 360795Mi
    pods: '234'
    nvidia.com/gpu: '4'
  price: '10.49'
  labels:
    karpenter.k8s.aws/instance-cpu: '48'
    karpenter.k8s.aws/instance-memory: '393216'
    karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    karpenter.k8s.aws/instance-gpu-name: l40s
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata:
  name: m6i.large
  annotations:
    earmark.dev/from-catalogue: 'true'
spec:
  capacity:
    cpu: 1930m
    memory: 6903Mi
    pods: '29'
  price: '0.096'
  labels:
    karpenter.k8s.aws/instance-cpu: '2'
    karpenter.k8s.aws/instance-memory: '8192'
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata:
  name: m6i.xlarge
  annotations:
    earmark.dev/from-catalogue: 'true'
spec:
  capacity:
    cpu: 3920m
    memory: 14162Mi
    pods: '58'
  price: '0.192'
  labels:
    karpenter.k8s.aws/instance-cpu: '4'
    karpenter.k8s.aws/instance-memory: '16384'
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata:
  name: m6i.2xlarge
  annotations:
    earmark.dev/from-catalogue: 'true'
spec:
  capacity:
    cpu: 7910m
    memory: 29317Mi
    pods: '58'
  price: '0.384'
  labels:
    karpenter.k8s.aws/instance-cpu: '8'
    karpenter.k8s.aws/instance-memory: '32768'
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata:
  name: m6i.4xlarge
  annotations:
    earmark.dev/from-catalogue: 'true'
spec:
  capacity:
    cpu: 15890m
    memory: 57691Mi
    pods: '110'
  price: '0.768'
  labels:
    karpenter.k8s.aws/instance-cpu: '16'
    karpenter.k8s.aws/instance-memory: '65536'
