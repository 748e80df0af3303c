# An invented cluster, without the fields that Earmark does not read. Saved as by:
# kubectl get nodes,pods,daemonsets,pdb,pvc,pv,storageclasses,limitranges,namespaces -A -o yaml
apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/capacity-reservation-id: cr-0a11111111111111a
      karpenter.k8s.aws/capacity-reservation-type: default
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.k8s.aws/instance-category: g
      karpenter.k8s.aws/instance-cpu: '48'
      karpenter.k8s.aws/instance-family: g6e
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-gpu-count: '4'
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
      karpenter.k8s.aws/instance-gpu-name: l40s
      karpenter.k8s.aws/instance-memory: '393216'
      karpenter.k8s.aws/instance-size: 12xlarge
      karpenter.sh/capacity-type: reserved
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: gpu
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-1-11.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.ebs.csi.aws.com/zone: us-east-1a
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: ip-10-0-1-11.ec2.internal
  spec:
    providerID: aws:///us-east-1a/i-01c4e7a19b3d5f601
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    allocatable:
      cpu: 47810m
      ephemeral-storage: '192188443124'
      memory: 381534494Ki
      nvidia.com/gpu: '4'
      pods: '234'
    capacity:
      cpu: '48'
      ephemeral-storage: 209702892Ki
      memory: 384533790Ki
      nvidia.com/gpu: '4'
      pods: '234'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.k8s.aws/instance-category: g
      karpenter.k8s.aws/instance-cpu: '48'
      karpenter.k8s.aws/instance-family: g6e
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-gpu-count: '4'
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
      karpenter.k8s.aws/instance-gpu-name: l40s
      karpenter.k8s.aws/instance-memory: '393216'
      karpenter.k8s.aws/instance-size: 12xlarge
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: gpu
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-1-12.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.ebs.csi.aws.com/zone: us-east-1a
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: ip-10-0-1-12.ec2.internal
  spec:
    providerID: aws:///us-east-1a/i-02c4e7a19b3d5f602
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    allocatable:
      cpu: 47810m
      ephemeral-storage: '192188443124'
      memory: 381534494Ki
      nvidia.com/gpu: '4'
      pods: '234'
    capacity:
      cpu: '48'
      ephemeral-storage: 209702892Ki
      memory: 384533790Ki
      nvidia.com/gpu: '4'
      pods: '234'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.k8s.aws/instance-category: g
      karpenter.k8s.aws/instance-cpu: '48'
      karpenter.k8s.aws/instance-family: g6e
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-gpu-count: '4'
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
      karpenter.k8s.aws/instance-gpu-name: l40s
      karpenter.k8s.aws/instance-memory: '393216'
      karpenter.k8s.aws/instance-size: 12xlarge
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: gpu
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-2-13.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.ebs.csi.aws.com/zone: us-east-1b
      topology.k8s.aws/zone-id: use1-az6
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1b
    name: ip-10-0-2-13.ec2.internal
  spec:
    providerID: aws:///us-east-1b/i-03c4e7a19b3d5f603
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    allocatable:
      cpu: 47810m
      ephemeral-storage: '192188443124'
      memory: 381534494Ki
      nvidia.com/gpu: '4'
      pods: '234'
    capacity:
      cpu: '48'
      ephemeral-storage: 209702892Ki
      memory: 384533790Ki
      nvidia.com/gpu: '4'
      pods: '234'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.k8s.aws/instance-category: g
      karpenter.k8s.aws/instance-cpu: '48'
      karpenter.k8s.aws/instance-family: g6e
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-gpu-count: '4'
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
      karpenter.k8s.aws/instance-gpu-name: l40s
      karpenter.k8s.aws/instance-memory: '393216'
      karpenter.k8s.aws/instance-size: 12xlarge
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: gpu
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-2-14.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.ebs.csi.aws.com/zone: us-east-1b
      topology.k8s.aws/zone-id: use1-az6
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1b
    name: ip-10-0-2-14.ec2.internal
  spec:
    providerID: aws:///us-east-1b/i-04c4e7a19b3d5f604
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    allocatable:
      cpu: 47810m
      ephemeral-storage: '192188443124'
      memory: 381534494Ki
      nvidia.com/gpu: '4'
      pods: '234'
    capacity:
      cpu: '48'
      ephemeral-storage: 209702892Ki
      memory: 384533790Ki
      nvidia.com/gpu: '4'
      pods: '234'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: default
      karpenter.k8s.aws/instance-category: m
      karpenter.k8s.aws/instance-cpu: '16'
      karpenter.k8s.aws/instance-family: m6i
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-memory: '65536'
      karpenter.k8s.aws/instance-size: 4xlarge
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: general
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-2-21.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.4xlarge
      topology.ebs.csi.aws.com/zone: us-east-1b
      topology.k8s.aws/zone-id: use1-az6
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1b
    name: ip-10-0-2-21.ec2.internal
  spec:
    providerID: aws:///us-east-1b/i-05c4e7a19b3d5f605
  status:
    allocatable:
      cpu: 15890m
      ephemeral-storage: '95491281146'
      memory: 61089669Ki
      pods: '234'
    capacity:
      cpu: '16'
      ephemeral-storage: 104779756Ki
      memory: 64088965Ki
      pods: '234'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: default
      karpenter.k8s.aws/instance-category: m
      karpenter.k8s.aws/instance-cpu: '8'
      karpenter.k8s.aws/instance-family: m6i
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-memory: '32768'
      karpenter.k8s.aws/instance-size: 2xlarge
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: general
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-1-22.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.ebs.csi.aws.com/zone: us-east-1a
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: ip-10-0-1-22.ec2.internal
  spec:
    providerID: aws:///us-east-1a/i-06c4e7a19b3d5f606
  status:
    allocatable:
      cpu: 7910m
      ephemeral-storage: '95491281146'
      memory: 31027650Ki
      pods: '58'
    capacity:
      cpu: '8'
      ephemeral-storage: 104779756Ki
      memory: 32044482Ki
      pods: '58'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: default
      karpenter.k8s.aws/instance-category: m
      karpenter.k8s.aws/instance-cpu: '4'
      karpenter.k8s.aws/instance-family: m6i
      karpenter.k8s.aws/instance-generation: '6'
      karpenter.k8s.aws/instance-memory: '16384'
      karpenter.k8s.aws/instance-size: xlarge
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/initialized: 'true'
      karpenter.sh/nodepool: general
      karpenter.sh/registered: 'true'
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-1-23.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.xlarge
      topology.ebs.csi.aws.com/zone: us-east-1a
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: ip-10-0-1-23.ec2.internal
  spec:
    providerID: aws:///us-east-1a/i-07c4e7a19b3d5f607
  status:
    allocatable:
      cpu: 3920m
      ephemeral-storage: '95491281146'
      memory: 15005409Ki
      pods: '58'
    capacity:
      cpu: '4'
      ephemeral-storage: 104779756Ki
      memory: 16022241Ki
      pods: '58'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      eks.amazonaws.com/capacityType: ON_DEMAND
      eks.amazonaws.com/nodegroup: system
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: ip-10-0-1-31.ec2.internal
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.large
      topology.ebs.csi.aws.com/zone: us-east-1a
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: ip-10-0-1-31.ec2.internal
  spec:
    providerID: aws:///us-east-1a/i-08c4e7a19b3d5f608
  status:
    allocatable:
      cpu: 1930m
      ephemeral-storage: '95491281146'
      memory: 7320944Ki
      pods: '29'
    capacity:
      cpu: '2'
      ephemeral-storage: 104779756Ki
      memory: 8011120Ki
      pods: '29'
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      reason: KubeletReady
      status: 'True'
      type: Ready
    nodeInfo:
      architecture: amd64
      kubeletVersion: v1.34.1-eks-113cf36
      operatingSystem: linux
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-k8x2m
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-11.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-1-11.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: nvidia-device-plugin
    name: nvidia-device-plugin-p4w7n
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: nvidia-device-plugin
      uid: 5b1c7e02-9d4a-4f36-8a10-001d42a1fe54
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-11.ec2.internal
    containers:
    - image: registry.example.com/nvidia-device-plugin:1.4.2
      name: nvidia-device-plugin
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    nodeName: ip-10-0-1-11.ec2.internal
    nodeSelector:
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-t9c5r
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-12.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-1-12.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: nvidia-device-plugin
    name: nvidia-device-plugin-d2h6v
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: nvidia-device-plugin
      uid: 5b1c7e02-9d4a-4f36-8a10-001d42a1fe54
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-12.ec2.internal
    containers:
    - image: registry.example.com/nvidia-device-plugin:1.4.2
      name: nvidia-device-plugin
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    nodeName: ip-10-0-1-12.ec2.internal
    nodeSelector:
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-z7b3q
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-2-13.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-2-13.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: nvidia-device-plugin
    name: nvidia-device-plugin-j5f8l
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: nvidia-device-plugin
      uid: 5b1c7e02-9d4a-4f36-8a10-001d42a1fe54
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-2-13.ec2.internal
    containers:
    - image: registry.example.com/nvidia-device-plugin:1.4.2
      name: nvidia-device-plugin
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    nodeName: ip-10-0-2-13.ec2.internal
    nodeSelector:
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-n6s4g
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-2-14.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-2-14.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: nvidia-device-plugin
    name: nvidia-device-plugin-v3m9t
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: nvidia-device-plugin
      uid: 5b1c7e02-9d4a-4f36-8a10-001d42a1fe54
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-2-14.ec2.internal
    containers:
    - image: registry.example.com/nvidia-device-plugin:1.4.2
      name: nvidia-device-plugin
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    nodeName: ip-10-0-2-14.ec2.internal
    nodeSelector:
      karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-q8r2c
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-2-21.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-2-21.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-l4d7x
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-22.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-1-22.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-g9w5k
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-23.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-1-23.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: aws-node
    name: aws-node-s2n8b
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: DaemonSet
      name: aws-node
      uid: 5b1c7e02-9d4a-4f36-8a10-000ba6cc00de
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - ip-10-0-1-31.ec2.internal
    containers:
    - image: registry.example.com/aws-node:1.4.2
      name: aws-node
      resources:
        requests:
          cpu: 50m
          memory: 64Mi
    hostNetwork: true
    nodeName: ip-10-0-1-31.ec2.internal
    tolerations:
    - operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: karpenter
    name: karpenter-6d9f7c8b54-h7t3p
    namespace: kube-system
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: karpenter-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000e312e614c
  spec:
    containers:
    - image: registry.example.com/karpenter:1.4.2
      name: karpenter
      resources:
        requests:
          cpu: '1'
          memory: 1Gi
    nodeName: ip-10-0-1-31.ec2.internal
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: chat
    name: chat-6d9f7c8b54-c5v6z
    namespace: ml
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: chat-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000612f115a0
  spec:
    containers:
    - image: registry.example.com/chat:1.4.2
      name: chat
      resources:
        limits:
          nvidia.com/gpu: '4'
        requests:
          cpu: '32'
          memory: 256Gi
          nvidia.com/gpu: '4'
    nodeName: ip-10-0-1-11.ec2.internal
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: chat
    name: chat-6d9f7c8b54-x4j9f
    namespace: ml
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: chat-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000612f115a0
  spec:
    containers:
    - image: registry.example.com/chat:1.4.2
      name: chat
      resources:
        limits:
          nvidia.com/gpu: '4'
        requests:
          cpu: '32'
          memory: 256Gi
          nvidia.com/gpu: '4'
    nodeName: ip-10-0-1-12.ec2.internal
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: chat
    name: chat-6d9f7c8b54-m8q2w
    namespace: ml
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: chat-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000612f115a0
  spec:
    containers:
    - image: registry.example.com/chat:1.4.2
      name: chat
      resources:
        limits:
          nvidia.com/gpu: '4'
        requests:
          cpu: '32'
          memory: 256Gi
          nvidia.com/gpu: '4'
    nodeName: ip-10-0-2-13.ec2.internal
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    annotations:
      karpenter.sh/do-not-disrupt: 'true'
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: finetune
    name: finetune-b6l5d
    namespace: ml
    ownerReferences:
    - apiVersion: batch/v1
      controller: true
      kind: Job
      name: finetune
      uid: 5b1c7e02-9d4a-4f36-8a10-000c9604c91e
  spec:
    containers:
    - image: registry.example.com/finetune:1.4.2
      name: finetune
      resources:
        limits:
          nvidia.com/gpu: '4'
        requests:
          cpu: '32'
          memory: 256Gi
          nvidia.com/gpu: '4'
    nodeName: ip-10-0-2-14.ec2.internal
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: postgres
    name: postgres-0
    namespace: shop
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: StatefulSet
      name: postgres
      uid: 5b1c7e02-9d4a-4f36-8a10-000cf376f757
  spec:
    containers:
    - image: registry.example.com/postgres:1.4.2
      name: postgres
      resources:
        requests:
          cpu: '2'
          memory: 8Gi
    nodeName: ip-10-0-2-21.ec2.internal
    volumes:
    - name: data
      persistentVolumeClaim:
        claimName: data-postgres-0
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: api
    name: api-6d9f7c8b54-r3g7s
    namespace: shop
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: api-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000495ae967a
  spec:
    containers:
    - image: registry.example.com/api:1.4.2
      name: api
      resources:
        requests:
          cpu: 1500m
          memory: 4Gi
    nodeName: ip-10-0-2-21.ec2.internal
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: api
    name: api-6d9f7c8b54-w9k4h
    namespace: shop
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: api-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000495ae967a
  spec:
    containers:
    - image: registry.example.com/api:1.4.2
      name: api
      resources:
        requests:
          cpu: 1500m
          memory: 4Gi
    nodeName: ip-10-0-1-23.ec2.internal
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      app: api
    name: api-6d9f7c8b54-f2p8n
    namespace: shop
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: api-6d9f7c8b54
      uid: 5b1c7e02-9d4a-4f36-8a10-000495ae967a
  spec:
    containers:
    - image: registry.example.com/api:1.4.2
      name: api
      resources:
        requests:
          cpu: 1500m
          memory: 4Gi
    nodeName: ip-10-0-1-23.ec2.internal
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      status: 'True'
      type: PodScheduled
    phase: Running
- apiVersion: apps/v1
  kind: DaemonSet
  metadata:
    name: aws-node
    namespace: kube-system
  spec:
    selector:
      matchLabels:
        app: aws-node
    template:
      metadata:
        labels:
          app: aws-node
      spec:
        containers:
        - image: registry.example.com/aws-node:1.4.2
          name: aws-node
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
        hostNetwork: true
        tolerations:
        - operator: Exists
- apiVersion: apps/v1
  kind: DaemonSet
  metadata:
    name: nvidia-device-plugin
    namespace: kube-system
  spec:
    selector:
      matchLabels:
        app: nvidia-device-plugin
    template:
      metadata:
        labels:
          app: nvidia-device-plugin
      spec:
        containers:
        - image: registry.example.com/nvidia-device-plugin:1.4.2
          name: nvidia-device-plugin
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
        nodeSelector:
          karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
        tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: chat
    namespace: ml
  spec:
    maxUnavailable: 1
    selector:
      matchLabels:
        app: chat
  status:
    currentHealthy: 3
    desiredHealthy: 2
    disruptionsAllowed: 1
    expectedPods: 3
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata:
    annotations:
      pv.kubernetes.io/bind-completed: 'yes'
    name: data-postgres-0
    namespace: shop
  spec:
    accessModes:
    - ReadWriteOnce
    resources:
      requests:
        storage: 100Gi
    storageClassName: gp3
    volumeName: pvc-3f8a1c52-7b64-4e09-9d21-c05e8b7a6f13
  status:
    phase: Bound
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    name: pvc-3f8a1c52-7b64-4e09-9d21-c05e8b7a6f13
  spec:
    accessModes:
    - ReadWriteOnce
    capacity:
      storage: 100Gi
    claimRef:
      kind: PersistentVolumeClaim
      name: data-postgres-0
      namespace: shop
    csi:
      driver: ebs.csi.aws.com
      volumeHandle: vol-0d41b7e9a2c6f3058
    nodeAffinity:
      required:
        nodeSelectorTerms:
        - matchExpressions:
          - key: topology.kubernetes.io/zone
            operator: In
            values:
            - us-east-1b
    storageClassName: gp3
  status:
    phase: Bound
- apiVersion: storage.k8s.io/v1
  kind: StorageClass
  metadata:
    name: gp3
  provisioner: ebs.csi.aws.com
  volumeBindingMode: WaitForFirstConsumer
kind: List
metadata:
  resourceVersion: ''
