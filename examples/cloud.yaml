# What the simulated cloud has sold, for the manifests in fleet/: earmark up --cloud examples/cloud.yaml
reservations:
- {provider: EKS, id: cr-0a11111111111111a, zone: us-east-2a, instanceType: p5.48xlarge, count: 2}
- {provider: EKS, id: cr-0b22222222222222b, zone: us-east-2b, instanceType: p5.48xlarge, count: 1, type: CapacityBlock, endsIn: 5h}
- {provider: GKE, name: l4-pool, zone: us-central1-a, instanceType: g2-standard-48, count: 4, endsIn: 21d}
