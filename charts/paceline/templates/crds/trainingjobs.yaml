{{- if .Values.primary }}
# Generated from the models in paceline.api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    singular: trainingjob
    shortNames:
    - tjob
    categories:
    - paceline
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.ready
      priority: 0
    - name: Health
      type: string
      jsonPath: .status.health
      priority: 0
    - name: Step
      type: string
      jsonPath: .status.stepTime
      priority: 0
    - name: Slowdown
      type: string
      jsonPath: .status.slowdown
      priority: 0
    - name: Remedy
      type: string
      jsonPath: .status.remedy
      priority: 0
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 0
    - name: Paused
      type: string
      jsonPath: .status.paused
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: A distributed training job that Paceline runs or attaches to, watches and repairs.
        properties:
          metadata:
            type: object
          spec:
            properties:
              nodes:
                maximum: 10000
                minimum: 1
                type: integer
                description: The number of pods. With `attach` it is optional, and the least to wait for.
              processesPerNode:
                default: 1
                description: The number of training processes in each pod.
                maximum: 64
                minimum: 1
                type: integer
              policy:
                maxLength: 253
                minLength: 1
                type: string
                description: 'The StragglerPolicy to follow: by default `default`, or `observe` with `attach`.'
              suspend:
                default: false
                description: Frees all pods until it is cleared, when a new attempt starts.
                type: boolean
              restartLimit:
                default: 3
                description: How many times the job's own failure may restart the whole gang. Disruptions
                  are free.
                maximum: 1000
                minimum: 0
                type: integer
              startTimeout:
                default: 15m
                description: How long some pods may hold nodes before all have started. Allow for pulling
                  the image.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
              deadline:
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                description: The job fails this long after it first ran. Resuming it starts the time again.
              cleanUp:
                enum:
                - Stop
                - Delete
                type: string
                default: Stop
                description: When the job ends, `Stop` frees the pods' resources and keeps their logs.
                  `Delete` keeps only the TrainingJob.
              ttlAfterFinished:
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                description: The TrainingJob is deleted this long after it has succeeded or failed.
              trainerContainer:
                maxLength: 63
                type: string
                description: The container that runs `torchrun`, and whose exit decides. By default, the
                  first.
              instrument:
                type: boolean
                description: Brings the training library into the trainer's image and turns it on, with
                  no change to the script. By default, as the chart's `instrument` says.
              maxActivations:
                maximum: 100000
                minimum: 1
                type: integer
                description: The most microbatches that a pipeline's rank may hold under a new order,
                  summed over its stages. By default, as many as fit in half of its free memory.
              inspector:
                properties:
                  plugin:
                    description: The path of `libnccl-profiler-inspector.so` in the trainer's image.
                    maxLength: 1024
                    pattern: ^/
                    type: string
                required:
                - plugin
                type: object
                description: Turns on NCCL Inspector, unless the template names a profiler plugin of its
                  own.
              podGroup:
                enum:
                - Volcano
                - Coscheduling
                type: string
                description: Makes a PodGroup for each attempt, so that this scheduler places all of its
                  pods or none.
              template:
                properties:
                  spec:
                    properties:
                      containers:
                        items:
                          properties:
                            name:
                              maxLength: 63
                              type: string
                          required:
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                        minItems: 1
                        type: array
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
                x-kubernetes-preserve-unknown-fields: true
                description: A pod template, passed through whole.
              attach:
                properties:
                  selector:
                    properties:
                      matchLabels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^[-._a-zA-Z0-9]*$
                          type: string
                        description: Labels that a pod must have.
                        maxProperties: 32
                        type: object
                        x-kubernetes-validations:
                        - message: keys must be label names
                          rule: self.all(k, k.matches('^[-./_a-zA-Z0-9]+$'))
                      matchExpressions:
                        default: []
                        description: Tests that it must pass.
                        items:
                          properties:
                            key:
                              description: A label's name.
                              maxLength: 317
                              pattern: ^[-./_a-zA-Z0-9]+$
                              type: string
                            operator:
                              description: How it is tested.
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              type: string
                            values:
                              default: []
                              description: For `In` and `NotIn`.
                              items:
                                maxLength: 63
                                pattern: ^[-._a-zA-Z0-9]*$
                                type: string
                              maxItems: 32
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        maxItems: 32
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - message: must not be empty, which would take every pod in the namespace
                      rule: (has(self.matchLabels) && size(self.matchLabels) > 0) || size(self.matchExpressions)
                        > 0
                    description: The job's training pods, and no others, in this namespace.
                required:
                - selector
                type: object
                description: 'In place of a template: watch pods that something else runs.'
            type: object
            x-kubernetes-validations:
            - message: needs one of template and attach
              rule: has(self.template) != has(self.attach)
            - fieldPath: .nodes
              message: is required with a template
              rule: has(self.nodes) || has(self.attach)
            - fieldPath: .trainerContainer
              message: must be the name of a container in spec.template
              rule: '!has(self.trainerContainer) || !has(self.template) || self.template.spec.containers.exists(c,
                c.name == self.trainerContainer)'
            - fieldPath: .attach
              message: leaves the pods to their owner, and so excludes suspend, deadline and inspector
              rule: '!has(self.attach) || !(self.suspend || has(self.deadline) || has(self.inspector))'
            - fieldPath: .attach
              message: cannot change the pods, and so excludes instrument and maxActivations; `paceline
                attach --instrument --patch` prints the patch for their owner
              rule: '!has(self.attach) || !(has(self.instrument) || has(self.maxActivations))'
            - fieldPath: .attach
              message: excludes podGroup
              rule: '!has(self.attach) || !has(self.podGroup)'
            - fieldPath: .podGroup
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.podGroup) ? has(oldSelf.podGroup) && self.podGroup == oldSelf.podGroup :
                !has(oldSelf.podGroup)'
            - fieldPath: .nodes
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.nodes) ? has(oldSelf.nodes) && self.nodes == oldSelf.nodes : !has(oldSelf.nodes)'
            - fieldPath: .processesPerNode
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.processesPerNode) ? has(oldSelf.processesPerNode) && self.processesPerNode
                == oldSelf.processesPerNode : !has(oldSelf.processesPerNode)'
            - fieldPath: .trainerContainer
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.trainerContainer) ? has(oldSelf.trainerContainer) && self.trainerContainer
                == oldSelf.trainerContainer : !has(oldSelf.trainerContainer)'
            - fieldPath: .inspector
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.inspector) ? has(oldSelf.inspector) && self.inspector == oldSelf.inspector
                : !has(oldSelf.inspector)'
            - fieldPath: .template
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.template) ? has(oldSelf.template) && self.template == oldSelf.template :
                !has(oldSelf.template)'
            - fieldPath: .attach
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.attach) ? has(oldSelf.attach) && self.attach == oldSelf.attach : !has(oldSelf.attach)'
            - fieldPath: .instrument
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.instrument) ? has(oldSelf.instrument) && self.instrument == oldSelf.instrument
                : !has(oldSelf.instrument)'
            - fieldPath: .maxActivations
              message: 'cannot change: delete the job and apply it again'
              rule: 'has(self.maxActivations) ? has(oldSelf.maxActivations) && self.maxActivations ==
                oldSelf.maxActivations : !has(oldSelf.maxActivations)'
          status:
            properties:
              phase:
                enum:
                - Pending
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job is in its life.
              restarts:
                description: How many times a failure has restarted the gang; if attached, anything.
                type: integer
              interruptions:
                description: How many times a disruption, a suspension or a start's time-out has. These
                  are free.
                type: integer
              evacuations:
                description: How many times `Evacuate` has. These are free too.
                type: integer
              avoidedNodes:
                description: The nodes that it was evacuated from, which later attempts keep off.
                items:
                  type: string
                type: array
              ready:
                type: string
                description: Pods whose trainer has started, out of all, as `3/4`.
              health:
                enum:
                - Healthy
                - Degraded
                - Mitigated
                - Unknown
                type: string
                description: '`Mitigated` when a verified remedy answers every finding. `Unknown` without
                  telemetry. A job that has ended has none.'
              stepTime:
                type: string
                description: The recent step time, rounded, as `1.25s`.
              slowdown:
                type: string
                description: The step time's excess over the baseline, as `54%`.
              remedy:
                enum: &id006
                - ReplanPipeline
                - ReweightPaths
                - InNetworkReduction
                - RebalanceBatch
                - ReorderRing
                - Multipath
                - Reconnect
                - Evacuate
                type: string
                description: The latest remedy in force.
              paused:
                type: string
                description: Set while this job or all are paused, with who asked, until when, and why.
              nextStep:
                type: string
                description: What a person should do next, if anything.
              findings:
                description: What is slow now.
                items:
                  properties:
                    kind:
                      enum: &id001
                      - Network
                      - Compute
                      - Hang
                      type: string
                      description: '`Network` for slow transfers, `Compute` for a late rank, `Hang` for
                        a standstill.'
                    stages:
                      description: 'In a pipeline: the slow stage, or the two ends of the slow link.'
                      items:
                        type: integer
                      type: array
                    ranks:
                      description: The global ranks at fault, where they are known.
                      items:
                        type: integer
                      type: array
                    pods:
                      description: The pods at fault; for a link, sender then receiver. Empty when the
                        place is unknown.
                      items:
                        type: string
                      type: array
                    nodes:
                      description: Their nodes. For a path, the nodes at which it is bad; none if it is
                        bad for all.
                      items:
                        type: string
                      type: array
                    path:
                      type: string
                      description: The Fabric's path at fault, as the agents' probes find.
                    trouble:
                      enum: &id002
                      - Dead
                      - Delayed
                      - Narrow
                      - Lossy
                      - Marked
                      - Collision
                      type: string
                      description: What is wrong with that path.
                    port:
                      type: string
                      description: The NIC port whose counters show the fault.
                    likely:
                      type: boolean
                      description: Set when the place rests on weak evidence, such as ring order. It then
                        triggers no remedy.
                    extent:
                      enum: &id003
                      - Link
                      - Node
                      - Paths
                      - Fabric
                      type: string
                      description: Set once the ranks have probed their links. The fault is on one `Link`,
                        on all of a `Node`'s, on some of the `Paths` between nodes, or on the whole `Fabric`.
                    loss:
                      enum: &id004
                      - Latency
                      - Bandwidth
                      type: string
                      description: What a `Network` fault has cost, where that can be told.
                    firstStep:
                      type: integer
                      description: The first slow step, outside a pipeline. 0 if the check at the job's
                        start has found it.
                    lastStep:
                      type: integer
                      description: The last, once it has ended.
                    since:
                      description: When it was found.
                      format: date-time
                      type: string
                    foundAfterMs:
                      type: integer
                      description: How long it had lasted by then, going by the steps' times.
                    until:
                      format: date-time
                      type: string
                      description: When it was found to have ended.
                    costMs:
                      type: integer
                      description: What it adds to a step, with no remedy. For a `Hang`, how long the
                        job had stood still. Probes cannot tell that of a path.
                    evidence:
                      description: What was measured.
                      type: string
                    gpu:
                      properties:
                        index:
                          description: Its number on the node.
                          type: string
                        clockMhz:
                          description: Its SM clock.
                          type: integer
                        peersMhz:
                          type: integer
                          description: That of the pod's other GPUs.
                        celsius:
                          type: integer
                          description: Its temperature.
                        throttledBy:
                          description: Why its clock is held down.
                          items:
                            enum: &id005
                            - PowerCap
                            - HardwareSlowdown
                            - Thermal
                            - PowerBrake
                            type: string
                          type: array
                      required:
                      - index
                      - clockMhz
                      type: object
                      description: The slow pod's slowest GPU, where Prometheus has DCGM's metrics.
                    episodes:
                      type: integer
                      description: 'Set once the place flaps: how many times it has failed.'
                    quietSince:
                      format: date-time
                      type: string
                      description: Set while a place that flaps is between two episodes.
                    quietSeconds:
                      type: integer
                      description: How long it has been quiet between its episodes, in all.
                  required:
                  - kind
                  - since
                  - evidence
                  type: object
                type: array
              pastFindings:
                description: The last few that ended within the hour.
                items:
                  properties:
                    kind:
                      enum: *id001
                      type: string
                      description: '`Network` for slow transfers, `Compute` for a late rank, `Hang` for
                        a standstill.'
                    stages:
                      description: 'In a pipeline: the slow stage, or the two ends of the slow link.'
                      items:
                        type: integer
                      type: array
                    ranks:
                      description: The global ranks at fault, where they are known.
                      items:
                        type: integer
                      type: array
                    pods:
                      description: The pods at fault; for a link, sender then receiver. Empty when the
                        place is unknown.
                      items:
                        type: string
                      type: array
                    nodes:
                      description: Their nodes. For a path, the nodes at which it is bad; none if it is
                        bad for all.
                      items:
                        type: string
                      type: array
                    path:
                      type: string
                      description: The Fabric's path at fault, as the agents' probes find.
                    trouble:
                      enum: *id002
                      type: string
                      description: What is wrong with that path.
                    port:
                      type: string
                      description: The NIC port whose counters show the fault.
                    likely:
                      type: boolean
                      description: Set when the place rests on weak evidence, such as ring order. It then
                        triggers no remedy.
                    extent:
                      enum: *id003
                      type: string
                      description: Set once the ranks have probed their links. The fault is on one `Link`,
                        on all of a `Node`'s, on some of the `Paths` between nodes, or on the whole `Fabric`.
                    loss:
                      enum: *id004
                      type: string
                      description: What a `Network` fault has cost, where that can be told.
                    firstStep:
                      type: integer
                      description: The first slow step, outside a pipeline. 0 if the check at the job's
                        start has found it.
                    lastStep:
                      type: integer
                      description: The last, once it has ended.
                    since:
                      description: When it was found.
                      format: date-time
                      type: string
                    foundAfterMs:
                      type: integer
                      description: How long it had lasted by then, going by the steps' times.
                    until:
                      format: date-time
                      type: string
                      description: When it was found to have ended.
                    costMs:
                      type: integer
                      description: What it adds to a step, with no remedy. For a `Hang`, how long the
                        job had stood still. Probes cannot tell that of a path.
                    evidence:
                      description: What was measured.
                      type: string
                    gpu:
                      properties:
                        index:
                          description: Its number on the node.
                          type: string
                        clockMhz:
                          description: Its SM clock.
                          type: integer
                        peersMhz:
                          type: integer
                          description: That of the pod's other GPUs.
                        celsius:
                          type: integer
                          description: Its temperature.
                        throttledBy:
                          description: Why its clock is held down.
                          items:
                            enum: *id005
                            type: string
                          type: array
                      required:
                      - index
                      - clockMhz
                      type: object
                      description: The slow pod's slowest GPU, where Prometheus has DCGM's metrics.
                    episodes:
                      type: integer
                      description: 'Set once the place flaps: how many times it has failed.'
                    quietSince:
                      format: date-time
                      type: string
                      description: Set while a place that flaps is between two episodes.
                    quietSeconds:
                      type: integer
                      description: How long it has been quiet between its episodes, in all.
                  required:
                  - kind
                  - since
                  - evidence
                  type: object
                type: array
              remedies:
                description: What could be done for this job.
                items:
                  properties:
                    name:
                      enum: *id006
                      type: string
                      description: The remedy.
                    available:
                      description: Whether it can act on this job.
                      type: boolean
                    reason:
                      type: string
                      description: Why it cannot, or why it leaves the present findings alone.
                  required:
                  - name
                  - available
                  type: object
                type: array
              signals:
                description: The telemetry and the means that the job has.
                items:
                  enum:
                  - StepTimes
                  - Inspector
                  - Pipeline
                  - Buckets
                  - Samples
                  - PathProbes
                  - Checkpoints
                  type: string
                type: array
              evidence:
                description: The policy's extra evidence, while there are findings.
                items:
                  properties:
                    name:
                      description: The policy's query.
                      type: string
                    answer:
                      enum:
                      - Series
                      - Empty
                      - Unknown
                      type: string
                      description: '`Unknown` for an error, a time-out or NaN.'
                    detail:
                      description: The first series, or what went wrong.
                      type: string
                  required:
                  - name
                  - answer
                  type: object
                type: array
              decisions:
                description: The last 32, those to do nothing included.
                items:
                  properties:
                    time:
                      description: When it was taken.
                      format: date-time
                      type: string
                    action:
                      description: '`Skipped`, `Held`, or the phase that a Remediation entered.'
                      type: string
                    remedy:
                      enum: *id006
                      type: string
                      description: The remedy, unless it is about all of them.
                    remediation:
                      type: string
                      description: The Remediation, if one was made.
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                  required:
                  - time
                  - action
                  - reason
                  - message
                  type: object
                type: array
              timeAccount:
                properties:
                  asOf:
                    description: When the totals were last brought up to date. They grow at the rates
                      from then on.
                    format: date-time
                    type: string
                  lostSeconds:
                    description: What faults have cost, against the healthy step time. An estimate.
                    type: number
                  wonSeconds:
                    description: What they would also have cost with no remedy. An estimate.
                    type: number
                  losing:
                    description: Seconds lost in each second.
                    type: number
                  winning:
                    description: Seconds won back in each second.
                    type: number
                  winningUntil:
                    format: date-time
                    type: string
                    description: When that ends, for a gain that can no longer be measured.
                required:
                - asOf
                type: object
                description: The time lost and won back, over all attempts.
              baseline:
                properties:
                  stepMs:
                    description: The healthy step time.
                    type: number
                  estimated:
                    type: boolean
                    description: Set while no healthy step has been seen, since a link has been slow from
                      the first.
                  spreadMs:
                    type: number
                    description: How much healthy steps vary, if that is much. It is tolerated on top
                      of the threshold.
                  traits:
                    description: What the job does by itself that makes its steps or ranks uneven. No
                      host is at fault.
                    items:
                      enum:
                      - Pauses
                      - UnevenBatches
                      - HeavyStage
                      type: string
                    type: array
                  cadence:
                    type: string
                    description: The operations that mark a step, if the job does not report its steps.
                  forwardMs:
                    description: Each stage's forward time for one microbatch.
                    items:
                      type: number
                    type: array
                  backwardMs:
                    description: Each stage's backward time, or its input gradient's if that pass is split.
                    items:
                      type: number
                    type: array
                  weightMs:
                    description: Each stage's weight-gradient time; 0 if backward passes are whole.
                    items:
                      type: number
                    type: array
                  linkDelayMs:
                    description: Each link's one-way transfer time.
                    items:
                      type: number
                    type: array
                  linkGapMs:
                    description: The least time between two arrivals, on each link whose bandwidth sets
                      it; else 0.
                    items:
                      type: number
                    type: array
                  operationMs:
                    additionalProperties:
                      type: number
                    type: object
                    description: Unused. The first release stored the time of each kind of operation here.
                required:
                - stepMs
                type: object
                description: This attempt's healthy timings.
              relearned:
                type: string
                description: The value of the annotation `paceline.dev/relearn` that was last obeyed.
              lastFailure:
                type: string
                description: The pod, node and exit code that ended the last attempt, or what disrupted
                  it.
              startTime:
                format: date-time
                type: string
                description: When the job first ran.
              startingSince:
                format: date-time
                type: string
                description: When the first pod got a node, until all have started.
              stoppingSince:
                format: date-time
                type: string
                description: When an attempt's pods were told to stop, until the next attempt is made.
              restingUntil:
                format: date-time
                type: string
                description: When the next attempt may be made, after one that never started.
              attachment:
                properties:
                  pods:
                    description: How many the attempt began with.
                    type: integer
                  finished:
                    description: The other matching pods, which had succeeded by then.
                    type: integer
                  fingerprint:
                    description: Of their UIDs and restart counts. A change is a new attempt.
                    type: string
                required:
                - pods
                - fingerprint
                type: object
                description: An attached job's pods, once all run.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              conditions:
                description: '`Running`, `Succeeded`, `Failed`, `Healthy`, `PolicyFound`, `DirectiveAccepted`,
                  `LinksDelegated`, `InspectorOn`, `Instrumented`, `LibraryOn`, `TelemetryComplete`, `Wired`,
                  `NodesTrusted` and `Attached`.'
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
        x-kubernetes-validations:
        - message: 'metadata.name becomes part of hostnames: it must start with a letter, and have at
            most 50 lower-case letters, digits and hyphens'
          rule: self.metadata.name.size() <= 50 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
{{- end }}
