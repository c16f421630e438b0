# One image serves the operator and the agents. It needs Python and the paceline wheel, not torch.
image:
  repository: paceline
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

operator:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

agent:
  # The kubelet's --root-dir. The agent mounts its pods folder.
  kubeletDir: /var/lib/kubelet
  # On the node's own address, since the agent uses the host's network.
  metricsPort: 9417
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {}
  # A job's health is Unknown if any of its nodes has no agent, and GPU nodes are often tainted.
  tolerations:
    - operator: Exists

# What a Fabric may use to move traffic. With none enabled, Paceline can change no route.
drivers:
  linux:
    # The agents then run as root, with NET_ADMIN. The image needs iproute2.
    enabled: false
  frr:
    enabled: false
    # The switches that a Fabric may name, as HOST or HOST:PORT.
    allow: []
    # A Secret with username, ssh-privatekey and known_hosts.
    secret: paceline-frr
  webhook:
    enabled: false
    # A Secret with the bearer token as `token`, and ca.crt unless a public CA signed the server.
    secret: paceline-webhook

# For in-network reduction. A job uses an aggregator only if a Fabric names it.
aggregator:
  # Pods named RELEASE-aggregator-0 and so on, each on a node of its own.
  replicas: 0
  # The most jobs that a pod serves at one time.
  jobs: 16
  # A node's messages in flight, of 128 KiB each. They should cover a round trip.
  window: 4
  # A Secret with `key`, which signs the jobs' tickets. When empty, the chart makes one and keeps it
  # across upgrades. An aggregator outside the cluster needs a copy.
  existingSecret: ""
  resources:
    requests: {cpu: 500m, memory: 192Mi}
  nodeSelector: {}
  tolerations: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt, valid for SERVICE.NAMESPACE.svc, where SERVICE is
  # the operator's Service. When empty, the chart makes one and keeps it across upgrades.
  existingSecret: ""

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # For all three, as your Prometheus's selectors require.
  labels: {}

# For the policies' guards and evidence. Without it, every guard holds.
prometheus:
  url: ""
  # A Secret with a bearer token as `token`, a CA as `ca.crt`, or both. It may be missing.
  secret: paceline-prometheus
  timeoutSeconds: 5

# No remedy starts, on any job, from when one of these is met until none has been for the window.
breaker:
  windowMinutes: 30
  # Jobs that became degraded within the window. Both this many, and this share of those running.
  degradedJobs: 5
  degradedPercent: 50
  # Remedies that were reverted within the window, for want of gain.
  reverts: 5

# What `paceline record` saves. The oldest goes first.
recordings:
  jobMiB: 128
  totalMiB: 512
  # Without one, they are lost with the operator's pod. For a longer history, raise both limits.
  volume:
    enabled: false
    storageClass: ""
    existingClaim: ""

# Changes to the spec of the StragglerPolicy named "default", as {slowdownThreshold: 15%}.
# An upgrade puts all three presets back, so keep other policies under names of their own.
defaultPolicy: {}
