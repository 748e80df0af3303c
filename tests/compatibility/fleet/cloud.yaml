reservations:
- {provider: EKS, id: cr-0a, zone: us-east-1a, instanceType: small, count: 2, tags: {purpose: inference}}
- {provider: EKS, id: cr-0b, zone: us-east-1a, instanceType: unwanted, count: 1}
