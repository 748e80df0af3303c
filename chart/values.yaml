image:
  # Build it from the Dockerfile and push it where every workload cluster can pull: gateways and edges run it too.
  repository: earmark
  tag: ""  # Defaults to the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Report what would be done, with no permission to write.
observeOnly: false

replicas: 2
# More flags for `earmark controller`, such as --drain-lead=60 or --public-edges.
extraArgs: []
extraEnv: []
logFormat: json

serviceAccount:
  # For a cloud role: eks.amazonaws.com/role-arn or iam.gke.io/gcp-service-account.
  annotations: {}

resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {memory: 2Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""

# A PodMonitor and a PrometheusRule. They need the Prometheus operator's CRDs.
monitoring:
  enabled: false
  labels: {}
