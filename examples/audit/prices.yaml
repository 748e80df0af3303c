# An invented account: an open reservation sits idle while a matching node that was launched with preference none runs.
# For your own prices: earmark catalog --cloud aws --region us-east-1 > prices.yaml
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: p5.48xlarge}
spec: {price: "55.04"}
---
apiVersion: earmark.dev/v1alpha1
kind: InstanceType
metadata: {name: g6e.12xlarge}
spec: {price: "10.49"}
