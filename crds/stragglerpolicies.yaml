# Generated from the models in paceline.api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stragglerpolicies.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Cluster
  names:
    kind: StragglerPolicy
    plural: stragglerpolicies
    singular: stragglerpolicy
    shortNames:
    - spol
    categories:
    - paceline
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {}
    additionalPrinterColumns:
    - name: Threshold
      type: string
      jsonPath: .spec.slowdownThreshold
      priority: 0
    - name: Steps
      type: integer
      jsonPath: .spec.persistence.steps
      priority: 0
    - name: Replan
      type: string
      jsonPath: .spec.remedies.replanPipeline.mode
      priority: 0
    - name: Reweight
      type: string
      jsonPath: .spec.remedies.reweightPaths.mode
      priority: 0
    - name: Reduce
      type: string
      jsonPath: .spec.remedies.inNetworkReduction.mode
      priority: 0
    - name: Evacuate
      type: string
      jsonPath: .spec.remedies.evacuate.mode
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: Thresholds, modes and brakes for the jobs that name it. An edit applies to running
          jobs.
        properties:
          metadata:
            type: object
          spec:
            properties:
              namespaces:
                default: []
                description: Those whose jobs may use it, by name or as `team-*`. By default, all.
                items:
                  maxLength: 63
                  type: string
                maxItems: 256
                type: array
              slowdownThreshold:
                default: 10%
                description: How far above its healthy time a step must be to count as slow.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a percentage from 1% to 999%, as 15%
                  rule: type(self) == string && self.matches('^[1-9][0-9]{0,2}([.][0-9]{1,2})?%$')
              persistence:
                properties:
                  steps:
                    default: 3
                    description: The number of steps in a row.
                    maximum: 50
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: How long a slowdown must last to be acted on, and a recovery to be believed.
              flapWindow:
                default: 1m
                description: A fault that returns within this time flaps. Its finding then stays open,
                  with any remedy that costs little, until the place has been quiet for as long. `0s`
                  turns that off.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
              hangTimeout:
                default: 10m
                description: How long live ranks may go without a step or a collective. Allow for checkpoints.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
              leastGain:
                default: 5%
                description: The share of a step that a remedy must promise. To stay, it must deliver
                  half of that.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a percentage from 1% to 999%, as 15%
                  rule: type(self) == string && self.matches('^[1-9][0-9]{0,2}([.][0-9]{1,2})?%$')
              approvalTimeout:
                default: 1h
                description: How long a proposal stands under `Approve`. It then expires, and is made
                  afresh.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
              keepRemediations:
                default: 7d
                description: How long an ended Remediation is kept, unless a budget or a cause still needs
                  it.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                  rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
              remedies:
                properties:
                  replanPipeline:
                    properties:
                      mode:
                        anyOf: &id001
                        - enum:
                          - 'Off'
                          - Observe
                          - Approve
                          - Auto
                        - enum:
                          - false
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: &id002
                        - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                          rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: &id003
                            - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                              rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    default: {}
                    description: Reorder the pipeline's operations to hide a slow link.
                  reweightPaths:
                    properties:
                      mode:
                        anyOf: *id001
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id002
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    default: {}
                    description: Move traffic off a Fabric's bad path. The strictest mode among the jobs
                      moved decides.
                  inNetworkReduction:
                    properties:
                      mode:
                        anyOf: *id001
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id002
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    default: {}
                    description: Sum a DDP job's gradients in a Fabric's aggregators or switches.
                  rebalanceBatch:
                    properties:
                      mode:
                        anyOf: *id001
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id002
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    description: Move samples from a slow rank to its peers. By default, as `replanPipeline`.
                  reorderRing:
                    properties:
                      mode:
                        anyOf: *id001
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id002
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    description: Reorder a data-parallel ring to avoid a slow link. By default, as `replanPipeline`.
                  multipath:
                    properties:
                      mode:
                        anyOf: *id001
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id002
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    description: Spray data-parallel collectives over many connections. By default, as
                      `replanPipeline`.
                  reconnect:
                    properties:
                      mode:
                        anyOf: *id001
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 0s
                        description: How long after one ends the next must wait, unless it takes over
                          from that one.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id002
                      budget:
                        properties:
                          actions:
                            default: 20
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1h
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                        type: object
                        default: {}
                        description: A limit for each job.
                    type: object
                    description: Move a process group to fresh connections, and so to other paths. By
                      default, the stricter of `replanPipeline` and `reorderRing`, and held by their guards.
                  evacuate:
                    properties:
                      mode:
                        anyOf:
                        - enum:
                          - 'Off'
                          - Observe
                          - Approve
                          - Auto
                        - enum:
                          - false
                        default: Approve
                        description: As for the other remedies.
                        x-kubernetes-preserve-unknown-fields: true
                      cooldown:
                        default: 30m
                        description: How long after one begins, or fails, the next must wait.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                          rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                      budget:
                        properties:
                          actions:
                            default: 2
                            description: How often it may be started on one job.
                            maximum: 1000
                            minimum: 0
                            type: integer
                          per:
                            default: 1d
                            description: Within any stretch of this length.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                              rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                        type: object
                        default: {}
                        description: A limit for each job.
                      restartCost:
                        default: 5m
                        description: What a checkpoint and a restart take. It is proposed once a fault
                          has cost as much.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                          rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                      checkpointTimeout:
                        default: 10m
                        description: How long to wait for the checkpoint. After that it has failed, and
                          the job trains on.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                          rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                      startTimeout:
                        default: 15m
                        description: How long the new attempt may take to start. After that it may use
                          any node.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                          rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                    type: object
                    default: {}
                    description: Take a checkpoint, and start a new attempt away from the culprit.
                type: object
                default: {}
                description: What each remedy may do.
              guards:
                default: []
                description: No remedy starts while one of these returns a series, or cannot be evaluated.
                items:
                  properties:
                    name:
                      description: As it appears in the job's status.
                      maxLength: 63
                      minLength: 1
                      type: string
                    query:
                      description: PromQL. It may use `$namespace` and `$job`, and `$nodes` and `$culprits`
                        after `=~`.
                      maxLength: 2048
                      minLength: 1
                      type: string
                      x-kubernetes-validations:
                      - message: has a placeholder that is not one of $namespace, $job, $nodes and $culprits
                        rule: '!self.matches(r''[$][{]?(node|culprit|namespaces|jobs)\b'') || self.contains(''(?P<'')'
                    remedies:
                      default: []
                      description: Those that it holds. By default, all.
                      items:
                        enum:
                        - ReplanPipeline
                        - ReweightPaths
                        - InNetworkReduction
                        - RebalanceBatch
                        - ReorderRing
                        - Multipath
                        - Reconnect
                        - Evacuate
                        type: string
                      maxItems: 8
                      type: array
                  required:
                  - name
                  - query
                  type: object
                maxItems: 16
                type: array
              evidence:
                default: []
                description: Shown beside a job's findings. They raise none, and start or hold nothing.
                items:
                  properties:
                    name:
                      description: As it appears in the job's status.
                      maxLength: 63
                      minLength: 1
                      type: string
                    query:
                      description: PromQL. It may use `$namespace` and `$job`, and `$nodes` and `$culprits`
                        after `=~`.
                      maxLength: 2048
                      minLength: 1
                      type: string
                      x-kubernetes-validations:
                      - message: has a placeholder that is not one of $namespace, $job, $nodes and $culprits
                        rule: '!self.matches(r''[$][{]?(node|culprit|namespaces|jobs)\b'') || self.contains(''(?P<'')'
                  required:
                  - name
                  - query
                  type: object
                maxItems: 16
                type: array
              suspectNodes:
                properties:
                  after:
                    default: 30s
                    description: How long a fault must have lasted to count against its node. An evacuation
                      always does.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                      rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                  fadeAfter:
                    default: 7d
                    description: How long an incident counts, with ever less weight.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a duration with a unit of s, m, h or d, as 90s or 1h30m
                      rule: type(self) == string && self.matches('^([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}$')
                  namespaces:
                    default: 2
                    description: How many must have had an incident on a node to make it suspect, with
                      no other evidence.
                    maximum: 100
                    minimum: 2
                    type: integer
                  taint:
                    default: false
                    description: Whether a suspect node gets a `NoSchedule` taint. Set it in the chart's
                      `defaultPolicy`, which gives the operator the right to.
                    type: boolean
                  taintAtMost:
                    default: 5%
                    description: Of all nodes, rounded down.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a percentage from 1% to 999%, as 15%
                      rule: type(self) == string && self.matches('^[1-9][0-9]{0,2}([.][0-9]{1,2})?%$')
                type: object
                default: {}
                description: What is made of a node's past. Only the policy `default` decides this, for
                  all jobs.
            type: object
            default: {}
          apiVersion:
            type: string
          kind:
            type: string
        type: object
