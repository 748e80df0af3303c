# An invented cluster, without the fields that Earmark does not read. Saved as by:
# kubectl get nodepools,nodeclaims,ec2nodeclasses -o yaml
apiVersion: v1
items:
- apiVersion: karpenter.sh/v1
  kind: NodePool
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    name: general
  spec:
    disruption:
      budgets:
      - nodes: 10%
      consolidateAfter: 24h
      consolidationPolicy: WhenEmpty
    limits:
      cpu: '200'
    template:
      spec:
        expireAfter: 720h
        nodeClassRef:
          group: karpenter.k8s.aws
          kind: EC2NodeClass
          name: default
        requirements:
        - key: kubernetes.io/arch
          operator: In
          values:
          - amd64
        - key: kubernetes.io/os
          operator: In
          values:
          - linux
        - key: karpenter.sh/capacity-type
          operator: In
          values:
          - on-demand
        - key: karpenter.k8s.aws/instance-category
          operator: In
          values:
          - c
          - m
          - r
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
- apiVersion: karpenter.sh/v1
  kind: NodePool
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    name: gpu
  spec:
    disruption:
      budgets:
      - nodes: 10%
      consolidateAfter: 24h
      consolidationPolicy: WhenEmpty
    limits:
      nvidia.com/gpu: '32'
    template:
      spec:
        expireAfter: 720h
        nodeClassRef:
          group: karpenter.k8s.aws
          kind: EC2NodeClass
          name: gpu
        requirements:
        - key: kubernetes.io/arch
          operator: In
          values:
          - amd64
        - key: kubernetes.io/os
          operator: In
          values:
          - linux
        - key: karpenter.sh/capacity-type
          operator: In
          values:
          - reserved
          - on-demand
        - key: karpenter.k8s.aws/instance-family
          operator: In
          values:
          - g6e
        taints:
        - effect: NoSchedule
          key: nvidia.com/gpu
          value: 'true'
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/capacity-reservation-id: cr-0a11111111111111a
      karpenter.k8s.aws/capacity-reservation-type: default
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.sh/capacity-type: reserved
      karpenter.sh/nodepool: gpu
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: gpu-x7k2p
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: gpu
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - gpu
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-1-11.ec2.internal
    providerID: aws:///us-east-1a/i-01c4e7a19b3d5f601
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/nodepool: gpu
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: gpu-m4q9d
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: gpu
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - gpu
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-1-12.ec2.internal
    providerID: aws:///us-east-1a/i-02c4e7a19b3d5f602
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/nodepool: gpu
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.k8s.aws/zone-id: use1-az6
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1b
    name: gpu-b8t5w
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: gpu
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - gpu
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-2-13.ec2.internal
    providerID: aws:///us-east-1b/i-03c4e7a19b3d5f603
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: gpu
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/nodepool: gpu
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: g6e.12xlarge
      topology.k8s.aws/zone-id: use1-az6
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1b
    name: gpu-r2n6h
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: gpu
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - gpu
    taints:
    - effect: NoSchedule
      key: nvidia.com/gpu
      value: 'true'
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-2-14.ec2.internal
    providerID: aws:///us-east-1b/i-04c4e7a19b3d5f604
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: default
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/nodepool: general
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.4xlarge
      topology.k8s.aws/zone-id: use1-az6
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1b
    name: general-c9v3j
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: default
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - general
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-2-21.ec2.internal
    providerID: aws:///us-east-1b/i-05c4e7a19b3d5f605
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: default
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/nodepool: general
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: general-f5z8l
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: default
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - general
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-1-22.ec2.internal
    providerID: aws:///us-east-1a/i-06c4e7a19b3d5f606
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    labels:
      karpenter.k8s.aws/ec2nodeclass: default
      karpenter.sh/capacity-type: on-demand
      karpenter.sh/nodepool: general
      kubernetes.io/arch: amd64
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.xlarge
      topology.k8s.aws/zone-id: use1-az4
      topology.kubernetes.io/region: us-east-1
      topology.kubernetes.io/zone: us-east-1a
    name: general-w6g4s
  spec:
    expireAfter: 720h
    nodeClassRef:
      group: karpenter.k8s.aws
      kind: EC2NodeClass
      name: default
    requirements:
    - key: karpenter.sh/nodepool
      operator: In
      values:
      - general
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    nodeName: ip-10-0-1-23.ec2.internal
    providerID: aws:///us-east-1a/i-07c4e7a19b3d5f607
- apiVersion: karpenter.k8s.aws/v1
  kind: EC2NodeClass
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    name: default
  spec:
    amiSelectorTerms:
    - alias: al2023@latest
    blockDeviceMappings:
    - deviceName: /dev/xvda
      ebs:
        volumeSize: 100Gi
        volumeType: gp3
    metadataOptions:
      httpEndpoint: enabled
      httpProtocolIPv6: disabled
      httpPutResponseHopLimit: 1
      httpTokens: required
    role: KarpenterNodeRole-prod
    securityGroupSelectorTerms:
    - tags:
        karpenter.sh/discovery: prod
    subnetSelectorTerms:
    - tags:
        karpenter.sh/discovery: prod
  status:
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    instanceProfile: prod_4821937465019283746
    securityGroups:
    - id: sg-0123456789abcdef0
      name: prod-nodes
    subnets:
    - id: subnet-0aaaaaaaaaaaaaaaa
      zone: us-east-1a
      zoneID: use1-az4
    - id: subnet-0bbbbbbbbbbbbbbbb
      zone: us-east-1b
      zoneID: use1-az6
- apiVersion: karpenter.k8s.aws/v1
  kind: EC2NodeClass
  metadata:
    creationTimestamp: '2027-01-11T09:00:00Z'
    name: gpu
  spec:
    amiSelectorTerms:
    - alias: al2023@latest
    blockDeviceMappings:
    - deviceName: /dev/xvda
      ebs:
        volumeSize: 200Gi
        volumeType: gp3
    capacityReservationSelectorTerms:
    - id: cr-0a11111111111111a
    metadataOptions:
      httpEndpoint: enabled
      httpProtocolIPv6: disabled
      httpPutResponseHopLimit: 1
      httpTokens: required
    role: KarpenterNodeRole-prod
    securityGroupSelectorTerms:
    - tags:
        karpenter.sh/discovery: prod
    subnetSelectorTerms:
    - tags:
        karpenter.sh/discovery: prod
  status:
    capacityReservations:
    - availabilityZone: us-east-1a
      id: cr-0a11111111111111a
      instanceMatchCriteria: targeted
      instanceType: g6e.12xlarge
      ownerID: '111122223333'
      reservationType: default
      state: active
    conditions:
    - lastTransitionTime: '2027-01-11T09:00:00Z'
      message: ''
      reason: Ready
      status: 'True'
      type: Ready
    instanceProfile: prod_4821937465019283746
    securityGroups:
    - id: sg-0123456789abcdef0
      name: prod-nodes
    subnets:
    - id: subnet-0aaaaaaaaaaaaaaaa
      zone: us-east-1a
      zoneID: use1-az4
    - id: subnet-0bbbbbbbbbbbbbbbb
      zone: us-east-1b
      zoneID: use1-az6
kind: List
metadata:
  resourceVersion: ''
