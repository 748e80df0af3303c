apiVersion: v1
kind: Pod
metadata: {name: ordinary, namespace: default}
spec:
  nodeSelector: {node.kubernetes.io/instance-type: c5.large}
  containers: [{name: main, image: any, resources: {requests: {cpu: 1, memory: 1Gi}}}]
