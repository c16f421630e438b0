{{- if .Values.primary }}
# Generated from the models in paceline.api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fabrics.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Cluster
  names:
    kind: Fabric
    plural: fabrics
    singular: fabric
    shortNames:
    - fab
    categories:
    - paceline
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Driver
      type: string
      jsonPath: .spec.driver
      priority: 0
    - name: Strategy
      type: string
      jsonPath: .spec.strategy
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Paths
      type: string
      jsonPath: .status.conditions[?(@.type=="PathsHealthy")].reason
      priority: 0
    - name: Plan
      type: string
      jsonPath: .status.conditions[?(@.type=="Applied")].reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: The paths between nodes, the one plan for them that all jobs share, and the aggregators.
        properties:
          metadata:
            type: object
          spec:
            properties:
              driver:
                enum:
                - linux
                - frr
                - webhook
                type: string
                description: 'What moves traffic: the nodes'' next-hop groups, BGP on the spines, or a
                  controller.'
              strategy:
                enum:
                - Flow
                - Spray
                type: string
                default: Flow
                description: '`Flow` for a few large flows. `Spray` for many, or for per-packet spraying.'
              dryRun:
                default: false
                description: Probe and plan, and show in `status.dryRun` what would be done.
                type: boolean
              moveWatchedJobs:
                default: false
                description: Let a repair that another job agrees to go ahead, though it also moves the
                  traffic of jobs whose policy only observes. Otherwise they hold it back.
                type: boolean
              paths:
                default: []
                description: The equal ways from any node to any other, such as spines. None, or at least
                  two.
                items:
                  properties:
                    name:
                      description: As it appears in findings.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-.\w]*$
                      type: string
                    uplink:
                      maxLength: 15
                      pattern: ^[^\s/]+$
                      type: string
                      description: The interface that leads to it, on multi-homed nodes. The `linux` driver
                        needs it.
                    frr:
                      properties:
                        host:
                          description: Where it takes SSH. The chart's `drivers.frr.allow` must list it.
                          maxLength: 253
                          pattern: ^[A-Za-z0-9][-.A-Za-z0-9]*$
                          type: string
                        port:
                          default: 22
                          description: Its SSH port.
                          maximum: 65535
                          minimum: 1
                          type: integer
                        routeMap:
                          default: PACELINE
                          description: Its outbound route map, whose entry with the description `paceline`
                            is edited.
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-\w]*$
                          type: string
                      required:
                      - host
                      type: object
                      description: Its spine. The `frr` driver needs it.
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              nodes:
                description: A node may be in one Fabric.
                items:
                  properties:
                    name:
                      description: The Kubernetes node.
                      maxLength: 253
                      minLength: 1
                      type: string
                    addresses:
                      default: []
                      description: 'Where it is probed: one address that every uplink reaches, or one
                        for each path, in order, that is routed over that path alone. A Fabric with no
                        paths needs none.'
                      items:
                        format: ipv4
                        maxLength: 15
                        type: string
                      maxItems: 16
                      type: array
                    group:
                      maximum: 4294967295
                      minimum: 1
                      type: integer
                      description: The next-hop group through which the other nodes reach it. The `linux`
                        driver needs it.
                    leaf:
                      maxLength: 63
                      type: string
                      description: Nodes behind one leaf cross no spine, and so do not probe one another.
                  required:
                  - name
                  type: object
                maxItems: 2048
                minItems: 2
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              probes:
                properties:
                  port:
                    default: 9418
                    description: The UDP port for single packets. Trains use the next one.
                    maximum: 65534
                    minimum: 1024
                    type: integer
                  budgetMbps:
                    default: 10
                    description: The most that a node sends, in Mbit/s, answers included.
                    maximum: 100
                    minimum: 2
                    type: integer
                  trainKib:
                    default: 96
                    description: A train's size. It must be twice the burst that a rate limit lets through.
                    maximum: 128
                    minimum: 72
                    type: integer
                  packetBytes:
                    default: 1400
                    description: The payload of each packet in a train. It must fit the paths' MTU.
                    maximum: 8972
                    minimum: 512
                    type: integer
                  dscp:
                    default: 0
                    description: Set it to the jobs' traffic class, so that probes wait in the same queues.
                    maximum: 63
                    minimum: 0
                    type: integer
                  leastDelayMs:
                    default: 2
                    description: A round trip counts as delayed only if it is longer than another path's
                      by this much.
                    maximum: 1000
                    minimum: 0.01
                    type: number
                type: object
                default: {}
                description: How the paths are measured.
              limits:
                properties:
                  minPaths:
                    default: 1
                    description: The least number of paths to keep between any two nodes.
                    maximum: 16
                    minimum: 1
                    type: integer
                  holdSeconds:
                    default: 30
                    description: How long a path must be healthy before it starts to come back. Each relapse
                      doubles it.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  planExpirySeconds:
                    default: 900
                    description: How long a plan outlasts the operator. Keep it longer than an upgrade
                      takes.
                    maximum: 86400
                    minimum: 10
                    type: integer
                type: object
                default: {}
                description: What no plan may overstep.
              webhook:
                properties:
                  url:
                    description: This Fabric's plan at the site's controller.
                    maxLength: 2048
                    pattern: ^https://[^\s/@]+(/\S*)?$
                    type: string
                required:
                - url
                type: object
                description: For the `webhook` driver.
              aggregators:
                default: []
                description: Where jobs on these nodes may have their gradients summed.
                items:
                  properties:
                    name:
                      description: As it appears in plans.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-.\w]*$
                      type: string
                    address:
                      format: ipv4
                      maxLength: 15
                      type: string
                      description: Where the jobs' pods reach it, if it runs outside the cluster.
                    pod:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: One of the chart's, such as `paceline-aggregator-0`.
                    port:
                      default: 9420
                      description: Its TCP port.
                      maximum: 65535
                      minimum: 1
                      type: integer
                    linkMbps:
                      description: The rate of its own link, each way, which every node's gradients cross.
                      maximum: 10000000
                      minimum: 1
                      type: integer
                    sumMbps:
                      default: 5000
                      description: The most that its CPU core can take in. `make bench-reduction` measures
                        it.
                      maximum: 10000000
                      minimum: 1
                      type: integer
                  required:
                  - name
                  - linkMbps
                  type: object
                  x-kubernetes-validations:
                  - message: needs either an address or a pod
                    rule: has(self.address) != has(self.pod)
                maxItems: 32
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              collnet:
                default: false
                description: Whether the switches can sum, through SHARP. Untested on that hardware.
                type: boolean
            required:
            - nodes
            type: object
            x-kubernetes-validations:
            - fieldPath: .paths
              message: a driver needs two paths or more, and paths need a driver
              rule: 'has(self.driver) ? self.paths.size() >= 2 : self.paths.size() == 0'
            - message: needs a driver and paths, or aggregators, or collnet
              rule: has(self.driver) || self.aggregators.size() > 0 || self.collnet
            - fieldPath: .paths
              message: the linux driver needs an uplink for every path
              rule: self.?driver.orValue('') != 'linux' || self.paths.all(p, has(p.uplink))
            - fieldPath: .paths
              message: the frr driver needs a switch (frr) for every path
              rule: self.?driver.orValue('') != 'frr' || self.paths.all(p, has(p.frr))
            - fieldPath: .webhook
              message: must be given for the webhook driver, and for no other
              rule: (self.?driver.orValue('') == 'webhook') == has(self.webhook)
            - fieldPath: .limits.minPaths
              message: cannot exceed the number of paths
              rule: '!has(self.driver) || self.limits.minPaths <= self.paths.size()'
            - fieldPath: .driver
              message: 'cannot change: delete the Fabric, which restores its paths, and apply it again'
              rule: 'has(self.driver) ? has(oldSelf.driver) && self.driver == oldSelf.driver : !has(oldSelf.driver)'
            - fieldPath: .paths
              message: 'cannot change: delete the Fabric, which restores its paths, and apply it again'
              rule: 'has(self.paths) ? has(oldSelf.paths) && self.paths == oldSelf.paths : !has(oldSelf.paths)'
            - fieldPath: .webhook
              message: 'cannot change: delete the Fabric, which restores its paths, and apply it again'
              rule: 'has(self.webhook) ? has(oldSelf.webhook) && self.webhook == oldSelf.webhook : !has(oldSelf.webhook)'
          status:
            properties:
              paths:
                description: Each path's health.
                items:
                  properties:
                    name:
                      description: The path.
                      type: string
                    health:
                      enum:
                      - Healthy
                      - Bad
                      - PartlyBad
                      - Recovering
                      - Unverified
                      - Unknown
                      type: string
                      description: '`Unknown` while no job''s nodes probe it. `Unverified` if it has never
                        answered.'
                    verified:
                      type: boolean
                      description: Set once a probe has been answered on it. Only then does silence mean
                        that it is dead.
                    rttMs:
                      type: number
                      description: The round trip. The figures are rewritten when a health changes, and
                        once a minute.
                    rateMbps:
                      type: integer
                      description: The rate at which trains arrive. On a fast path, that is the agent's
                        own limit.
                    lostPercent:
                      type: number
                      description: Probes that were not answered.
                    markedPercent:
                      type: number
                      description: Probes that met congestion, by their ECN marks.
                  required:
                  - name
                  - health
                  type: object
                type: array
              measuredAt:
                format: date-time
                type: string
                description: When those figures were taken.
              faults:
                description: What is bad, or on its way back.
                items:
                  properties:
                    path:
                      description: The path.
                      type: string
                    nodes:
                      description: None for the whole path; one for that node's link to it; two for the
                        way between them.
                      items:
                        type: string
                      type: array
                    trouble:
                      enum: &id001
                      - Dead
                      - Delayed
                      - Narrow
                      - Lossy
                      - Marked
                      - Collision
                      type: string
                      description: What is wrong.
                    evidence:
                      description: What the agents measured.
                      type: string
                    since:
                      description: When it was found.
                      format: date-time
                      type: string
                    held:
                      type: string
                      description: Why the plan leaves it alone.
                    waitsFor:
                      description: The jobs whose policies hold it.
                      items:
                        type: string
                      type: array
                    watchedJobs:
                      description: Those of them that are only watched, if they hold it back for a job
                        that is not.
                      items:
                        type: string
                      type: array
                    speed:
                      description: An estimate of a flow's speed on it, as a share of that on the best
                        path.
                      type: number
                    weight:
                      description: The percentage of its usual share that the strategy gives it.
                      type: integer
                    clearSince:
                      format: date-time
                      type: string
                      description: Since when it has been healthy again.
                    risesAt:
                      format: date-time
                      type: string
                      description: When its weight will next rise, if it stays as much better as it is.
                    relapses:
                      description: How often it has gone bad again after coming back, each time within
                        an hour.
                      type: integer
                  required:
                  - path
                  - trouble
                  - evidence
                  - since
                  - speed
                  - weight
                  type: object
                type: array
              pastFaults:
                description: The last few that ended within the hour.
                items:
                  properties:
                    path:
                      description: The path.
                      type: string
                    nodes:
                      description: None for the whole path; one for that node's link to it; two for the
                        way between them.
                      items:
                        type: string
                      type: array
                    trouble:
                      enum: *id001
                      type: string
                      description: What is wrong.
                    evidence:
                      description: What the agents measured.
                      type: string
                    since:
                      description: When it was found.
                      format: date-time
                      type: string
                    held:
                      type: string
                      description: Why the plan leaves it alone.
                    waitsFor:
                      description: The jobs whose policies hold it.
                      items:
                        type: string
                      type: array
                    watchedJobs:
                      description: Those of them that are only watched, if they hold it back for a job
                        that is not.
                      items:
                        type: string
                      type: array
                    speed:
                      description: An estimate of a flow's speed on it, as a share of that on the best
                        path.
                      type: number
                    weight:
                      description: The percentage of its usual share that the strategy gives it.
                      type: integer
                    clearSince:
                      format: date-time
                      type: string
                      description: Since when it has been healthy again.
                    risesAt:
                      format: date-time
                      type: string
                      description: When its weight will next rise, if it stays as much better as it is.
                    relapses:
                      description: How often it has gone bad again after coming back, each time within
                        an hour.
                      type: integer
                  required:
                  - path
                  - trouble
                  - evidence
                  - since
                  - speed
                  - weight
                  type: object
                type: array
              collision:
                properties:
                  path:
                    description: The path.
                    type: string
                  nodes:
                    description: None for the whole path; one for that node's link to it; two for the
                      way between them.
                    items:
                      type: string
                    type: array
                  trouble:
                    enum: *id001
                    type: string
                    description: What is wrong.
                  evidence:
                    description: What the agents measured.
                    type: string
                  since:
                    description: When it was found.
                    format: date-time
                    type: string
                  held:
                    type: string
                    description: Why the plan leaves it alone.
                  waitsFor:
                    description: The jobs whose policies hold it.
                    items:
                      type: string
                    type: array
                  watchedJobs:
                    description: Those of them that are only watched, if they hold it back for a job that
                      is not.
                    items:
                      type: string
                    type: array
                  pins:
                    description: What would part the flows.
                    items:
                      properties:
                        node:
                          description: The sender.
                          type: string
                        peer:
                          description: The receiver.
                          type: string
                        paths:
                          description: In the order in which they divide the range of the flows' hashes.
                          items:
                            type: string
                          type: array
                        weights:
                          description: Each one's part of that range.
                          items:
                            type: integer
                          type: array
                      required:
                      - node
                      - peer
                      - paths
                      - weights
                      type: object
                    type: array
                  jobs:
                    description: The jobs that ran when it was found. It is forgotten when they change.
                    items:
                      type: string
                    type: array
                  trafficMbps:
                    description: What the pinned nodes sent before.
                    type: integer
                  partedMbps:
                    type: integer
                    description: What they sent with the pins.
                required:
                - path
                - trouble
                - evidence
                - since
                - pins
                - jobs
                - trafficMbps
                type: object
                description: Large flows that share a healthy link.
              reroutes:
                description: Where `Flow` has put the flows, for as long as their paths are drained.
                items:
                  properties:
                    node:
                      description: The sender.
                      type: string
                    peer:
                      description: The receiver.
                      type: string
                    paths:
                      description: In the order in which they divide the range of the flows' hashes.
                      items:
                        type: string
                      type: array
                    weights:
                      description: Each one's part of that range.
                      items:
                        type: integer
                      type: array
                  required:
                  - node
                  - peer
                  - paths
                  - weights
                  type: object
                type: array
              jobs:
                description: The jobs that run across it, as `namespace/name`. The plan ends with the
                  last.
                items:
                  type: string
                type: array
              plan:
                properties:
                  generation:
                    description: It rises with every change.
                    type: integer
                  since:
                    format: date-time
                    type: string
                    description: When it was made.
                  cuts:
                    description: The paths that get less than their usual share.
                    items:
                      properties:
                        path:
                          description: The path.
                          type: string
                        nodes:
                          description: None for the whole path; one for that node's traffic; two for what
                            they exchange.
                          items:
                            type: string
                          type: array
                        weight:
                          description: The percentage of its usual share that it keeps. 0 drains it.
                          type: integer
                      required:
                      - path
                      - weight
                      type: object
                    type: array
                  pins:
                    description: The large flows that are kept apart.
                    items:
                      properties:
                        node:
                          description: The sender.
                          type: string
                        peer:
                          description: The receiver.
                          type: string
                        paths:
                          description: In the order in which they divide the range of the flows' hashes.
                          items:
                            type: string
                          type: array
                        weights:
                          description: Each one's part of that range.
                          items:
                            type: integer
                          type: array
                      required:
                      - node
                      - peer
                      - paths
                      - weights
                      type: object
                    type: array
                type: object
                description: What the driver is asked for.
              applied:
                properties:
                  generation:
                    description: It rises with every change.
                    type: integer
                  since:
                    format: date-time
                    type: string
                    description: When it was made.
                  cuts:
                    description: The paths that get less than their usual share.
                    items:
                      properties:
                        path:
                          description: The path.
                          type: string
                        nodes:
                          description: None for the whole path; one for that node's traffic; two for what
                            they exchange.
                          items:
                            type: string
                          type: array
                        weight:
                          description: The percentage of its usual share that it keeps. 0 drains it.
                          type: integer
                      required:
                      - path
                      - weight
                      type: object
                    type: array
                  pins:
                    description: The large flows that are kept apart.
                    items:
                      properties:
                        node:
                          description: The sender.
                          type: string
                        peer:
                          description: The receiver.
                          type: string
                        paths:
                          description: In the order in which they divide the range of the flows' hashes.
                          items:
                            type: string
                          type: array
                        weights:
                          description: Each one's part of that range.
                          items:
                            type: integer
                          type: array
                      required:
                      - node
                      - peer
                      - paths
                      - weights
                      type: object
                    type: array
                type: object
                description: The last plan that the driver read back.
              rollbacks:
                description: Plans in a row that could not be applied.
                type: integer
              retryAt:
                format: date-time
                type: string
                description: After a rollback, when the next plan may be tried.
              dryRun:
                description: What the driver would do, under `spec.dryRun`.
                items:
                  type: string
                type: array
              aggregators:
                description: Each aggregator's place and users.
                items:
                  properties:
                    name:
                      description: The aggregator.
                      type: string
                    address:
                      type: string
                      description: Where it is, if it can be used.
                    node:
                      type: string
                      description: Its pod's node, whose link it shares with any job there.
                    problem:
                      type: string
                      description: Why it cannot be used.
                    jobs:
                      description: The jobs that use it, as `namespace/name`.
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  type: object
                type: array
              conditions:
                description: '`Ready`, and where they apply, `PathsHealthy`, `Applied` and `AggregatorsUsable`.'
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - spec
        type: object
{{- end }}
