# Generated from scripts/chart_values.py by `make generate`.

image:
  # Built from the Dockerfile. It serves every part.
  repository: paceline
  # By default, the chart's appVersion.
  tag: ''
  # As sha256:..., to pin it.
  digest: ''
  # For it.
  pullPolicy: IfNotPresent

# As [{name: registry}].
imagePullSecrets: []

# For all of Paceline's own pods.
runtimeClassName: ''

# Those whose jobs it runs, and has rights in. They must exist. With none, all.
namespaces: []

# It installs the CRDs and policies, and keeps the Fabrics. Of several releases that share a
# cluster's namespaces between them, only one may.
primary: true

# Instruments every job that does not set spec.instrument. The jobs' pods must then be able to pull
# the image above.
instrument: false

operator:
  # Of each pod. For 16,000 ranks, give it a core and 1.5Gi.
  resources: {requests: {cpu: 100m, memory: 256Mi}}
  # The labels of the nodes that it may run on.
  nodeSelector: {}
  # The taints that it puts up with.
  tolerations: []
  # Its PriorityClass.
  priorityClassName: ''
  # With 2, one is a standby, which takes over within 20 seconds.
  replicas: 1

agent:
  # Of each pod.
  resources: {requests: {cpu: 50m, memory: 128Mi}}
  # The labels of the nodes that it may run on.
  nodeSelector: {}
  # All, since GPU nodes are often tainted, and a job is Unknown if one has no agent.
  tolerations: [{operator: Exists}]
  # Its PriorityClass.
  priorityClassName: ''
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # On the node's own address.
  metricsPort: 9417

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes, valid for RELEASE-
  # operator.NAMESPACE.svc. When empty, a hook makes one that lasts ten years.
  existingSecret: ''

networkPolicy:
  # Limits who may connect to the operator and the aggregators.
  enabled: false
  # Peers that may reach the reports' port; with none, any. Agents and the API server come from
  # their nodes' addresses, so give ipBlocks.
  reportsFrom: []
  # Likewise for the metrics: your Prometheus.
  metricsFrom: []
  # Likewise for the aggregators: the training pods.
  sumsFrom: []

drivers:
  linux:
    # Host routes. Agents then run as root, with NET_ADMIN.
    enabled: false
  frr:
    # FRR switches, over SSH.
    enabled: false
    # Those that a Fabric may name, as HOST or HOST:PORT.
    allow: []
    # With username, ssh-privatekey and known_hosts.
    secret: paceline-frr
  webhook:
    # Your own fabric controller, over HTTPS.
    enabled: false
    # With token, and ca.crt unless a public CA signed the server.
    secret: paceline-webhook

aggregator:
  # Pods named RELEASE-aggregator-N, each on a node of its own.
  replicas: 0
  # The most that a pod serves at one time.
  jobs: 16
  # A node's messages in flight, of 128 KiB. Cover a round trip.
  window: 4
  # A Secret with key, which signs the jobs' tickets. When empty, a hook makes one. An aggregator
  # outside the cluster needs a copy.
  existingSecret: ''
  # Of each pod.
  resources: {requests: {cpu: 500m, memory: 192Mi}}
  # The labels of the nodes that it may run on.
  nodeSelector: {}
  # The taints that it puts up with.
  tolerations: []
  # Its PriorityClass.
  priorityClassName: ''

monitoring:
  # A PodMonitor. It needs the Prometheus Operator.
  podMonitor: false
  # A PrometheusRule, likewise.
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # For all three, as your selectors require.
  labels: {}

prometheus:
  # For the policies' guards and evidence. Without it, every guard holds.
  url: ''
  # With token, ca.crt or both. It may be missing.
  secret: paceline-prometheus
  # For each query.
  timeoutSeconds: 5

breaker:
  # No remedy starts until a limit has not been met for this long.
  windowMinutes: 30
  # It opens when this many jobs degrade within the window,
  degradedJobs: 5
  # if they are this share of those running,
  degradedPercent: 50
  # or when this many remedies are reverted for want of gain.
  reverts: 5

recordings:
  # What `paceline record` can save of one job. The oldest goes first.
  jobMiB: 128
  # Of all jobs.
  totalMiB: 512
  volume:
    # Without one, recordings are lost with the operator's pod.
    enabled: false
    # For the claim that the chart makes.
    storageClass: ''
    # In its place.
    existingClaim: ''

# Changes to the spec of the policy `default`, as {slowdownThreshold: 15%}. An upgrade puts all
# three presets back, so keep other policies under names of their own.
defaultPolicy: {}
