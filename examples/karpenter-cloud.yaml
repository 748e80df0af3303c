# The reservations of karpenter/, as the simulated cloud sells them: earmark up --cloud examples/karpenter-cloud.yaml
reservations:
- {provider: EKS, id: cr-0a11111111111111a, zone: us-east-1a, instanceType: g6e.12xlarge, count: 1}
- {provider: EKS, id: cr-0b22222222222222b, zone: us-east-1a, instanceType: g6e.12xlarge, count: 2}
