# Generated from the models in paceline.api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: remediations.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Namespaced
  names:
    kind: Remediation
    plural: remediations
    singular: remediation
    shortNames:
    - remed
    categories:
    - paceline
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Job
      type: string
      jsonPath: .spec.job
      priority: 0
    - name: Remedy
      type: string
      jsonPath: .spec.remedy
      priority: 0
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Before(ms)
      type: integer
      jsonPath: .spec.proposal.degradedStepMs
      priority: 0
    - name: Predicted(ms)
      type: integer
      jsonPath: .spec.proposal.predictedStepMs
      priority: 0
    - name: Measured(ms)
      type: integer
      jsonPath: .status.result.stepMs
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: One action on one job. The operator creates it, and it is deleted with the job.
        properties:
          metadata:
            type: object
          spec:
            properties:
              job:
                description: The TrainingJob.
                type: string
              attempt:
                description: The attempt of that job.
                type: integer
              remedy:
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
                description: The remedy.
              proposal:
                properties:
                  summary:
                    description: The action, in words.
                    type: string
                  findings:
                    description: The findings that it answers.
                    items:
                      properties:
                        kind:
                          enum:
                          - Network
                          - Compute
                          - Hang
                          type: string
                          description: '`Network` for slow transfers, `Compute` for a late rank, `Hang`
                            for a standstill.'
                        stages:
                          default: []
                          description: 'In a pipeline: the slow stage, or the two ends of the slow link.'
                          items:
                            type: integer
                          type: array
                        ranks:
                          default: []
                          description: The global ranks at fault, where they are known.
                          items:
                            type: integer
                          type: array
                        pods:
                          default: []
                          description: The pods at fault; for a link, sender then receiver. Empty when
                            the place is unknown.
                          items:
                            type: string
                          type: array
                        nodes:
                          default: []
                          description: Their nodes. For a path, the nodes at which it is bad; none if
                            it is bad for all.
                          items:
                            type: string
                          type: array
                        path:
                          type: string
                          description: The Fabric's path at fault, as the agents' probes find.
                        trouble:
                          enum:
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
                          description: Set when the place rests on weak evidence, such as ring order.
                            It then triggers no remedy.
                        extent:
                          enum:
                          - Link
                          - Node
                          - Paths
                          - Fabric
                          type: string
                          description: Set once the ranks have probed their links. The fault is on one
                            `Link`, on all of a `Node`'s, on some of the `Paths` between nodes, or on
                            the whole `Fabric`.
                        loss:
                          enum:
                          - Latency
                          - Bandwidth
                          type: string
                          description: What a `Network` fault has cost, where that can be told.
                        firstStep:
                          type: integer
                          description: The first slow step, outside a pipeline. 0 if the check at the
                            job's start has found it.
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
                          description: What it adds to a step, with no remedy. For a `Hang`, how long
                            the job had stood still. Probes cannot tell that of a path.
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
                              default: []
                              description: Why its clock is held down.
                              items:
                                enum:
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
                  degradedStepMs:
                    type: integer
                    description: 'The step time with no remedy: measured, or estimated if it takes over
                      from another.'
                  predictedStepMs:
                    type: integer
                    description: The step time expected with it. `ReweightPaths` goes by probes, and gives
                      none.
                  pipeline:
                    properties:
                      order:
                        description: 'Each rank''s operations: `F` forward, `B` input gradient, `W` weight
                          gradient. A number names the stage of those that follow.'
                        items:
                          type: string
                        type: array
                      delegatedLinks:
                        default: []
                        description: The global ranks whose links to the next stage use delegated transfers.
                        items:
                          type: integer
                        type: array
                      linkDelayMs:
                        description: The measured delays that it was made for.
                        items:
                          type: number
                        type: array
                      linkGapMs:
                        default: []
                        description: The least time between two arrivals, on each link that lacks bandwidth;
                          else 0.
                        items:
                          type: number
                        type: array
                      oldModelMs:
                        description: The pipeline model's step time for the job's own plan under those
                          delays.
                        type: number
                    required:
                    - order
                    - linkDelayMs
                    - oldModelMs
                    type: object
                    description: The plan, for `ReplanPipeline`.
                  reduction:
                    properties:
                      mode:
                        description: Where gradients are summed.
                        enum:
                        - aggregator
                        - collnet
                        type: string
                      aggregators:
                        default: []
                        description: Those that share the work.
                        items:
                          properties:
                            name:
                              description: The aggregator.
                              type: string
                            address:
                              description: Its address.
                              type: string
                            port:
                              description: Its port.
                              type: integer
                            share:
                              description: Its part of the job's messages, against the others'.
                              type: integer
                          required:
                          - name
                          - address
                          - port
                          - share
                          type: object
                        type: array
                      nodes:
                        description: How many nodes the job's ranks are on.
                        type: integer
                      linkMbps:
                        description: The rate at which the ring was seen to move over its slowest link.
                        type: number
                    required:
                    - mode
                    - nodes
                    - linkMbps
                    type: object
                    description: The plan, for `InNetworkReduction`.
                  batch:
                    properties:
                      slowRanks:
                        description: Those that give samples to the others. The ranks work out the shares
                          for each step.
                        items:
                          properties:
                            rank:
                              description: The global rank.
                              type: integer
                            slowness:
                              description: How many times as long as its peers it takes for a sample.
                              type: number
                          required:
                          - rank
                          - slowness
                          type: object
                        type: array
                      lostMs:
                        description: What they add to the forward and backward passes with no remedy,
                          by the model.
                        type: number
                    required:
                    - slowRanks
                    - lostMs
                    type: object
                    description: The plan, for `RebalanceBatch`.
                  route:
                    properties:
                      avoidedLinks:
                        default: []
                        description: The links whose nodes are no longer to be neighbours. The ranks work
                          out the order.
                        items:
                          properties:
                            rank:
                              description: A global rank at one end.
                              type: integer
                            peer:
                              description: One at the other.
                              type: integer
                          required:
                          - rank
                          - peer
                          type: object
                        type: array
                      multipath:
                        default: false
                        description: Whether the collectives go over Paceline's transport.
                        type: boolean
                      groups:
                        default: []
                        description: The process groups that lose the time, and are moved. If there are
                          none, all busy ones.
                        items:
                          type: string
                        type: array
                    type: object
                    description: The plan, for `ReorderRing` and `Multipath`.
                  reconnect:
                    properties:
                      groups:
                        default: []
                        description: The process groups that draw fresh connections. If there are none,
                          all that the steps use.
                        items:
                          type: string
                        type: array
                      oddsPercent:
                        description: The chance that one set of fresh connections misses every slow path.
                        type: integer
                      candidates:
                        description: How many sets each group may try.
                        type: integer
                      budgetSeconds:
                        description: How long training may stand still for that.
                        type: integer
                      healthyPercent:
                        description: A set that takes this much of the present time, or less, ends the
                          search.
                        type: integer
                    required:
                    - oddsPercent
                    - candidates
                    - budgetSeconds
                    - healthyPercent
                    type: object
                    description: The plan, for `Reconnect`.
                  evacuation:
                    properties:
                      nodes:
                        description: Those to leave.
                        items:
                          type: string
                        type: array
                      checkpoint:
                        description: Whether the job is first asked for one.
                        type: boolean
                      costSeconds:
                        description: What the policy takes a restart to cost.
                        type: integer
                      workLostSeconds:
                        description: 'With no checkpoint, the most work that is lost: all since the attempt
                          began.'
                        type: integer
                      request:
                        type: string
                        description: The annotation `paceline.dev/evacuate` that asked for it, if it was
                          started by hand.
                    required:
                    - nodes
                    - checkpoint
                    - costSeconds
                    - workLostSeconds
                    type: object
                    description: The plan, for `Evacuate`.
                  fabric:
                    type: string
                    description: The Fabric that holds the plan of `ReweightPaths`, or the aggregators.
                required:
                - summary
                - findings
                type: object
                description: The evidence and the prediction.
              approved:
                default: false
                description: Set it to let the action go ahead under the `Approve` mode.
                type: boolean
              rejected:
                default: false
                description: Set it to turn the action down, or undo it. It is not proposed again for
                  this cause.
                type: boolean
            required:
            - job
            - attempt
            - remedy
            - proposal
            type: object
            x-kubernetes-validations:
            - fieldPath: .job
              message: 'cannot change: only approved and rejected may be edited'
              rule: 'has(self.job) ? has(oldSelf.job) && self.job == oldSelf.job : !has(oldSelf.job)'
            - fieldPath: .attempt
              message: 'cannot change: only approved and rejected may be edited'
              rule: 'has(self.attempt) ? has(oldSelf.attempt) && self.attempt == oldSelf.attempt : !has(oldSelf.attempt)'
            - fieldPath: .remedy
              message: 'cannot change: only approved and rejected may be edited'
              rule: 'has(self.remedy) ? has(oldSelf.remedy) && self.remedy == oldSelf.remedy : !has(oldSelf.remedy)'
            - fieldPath: .proposal
              message: 'cannot change: only approved and rejected may be edited'
              rule: 'has(self.proposal) ? has(oldSelf.proposal) && self.proposal == oldSelf.proposal :
                !has(oldSelf.proposal)'
          status:
            properties:
              phase:
                enum:
                - Proposed
                - Applying
                - Verifying
                - Active
                - Withdrawn
                - Reverted
                - Inconclusive
                - Failed
                type: string
                description: Where it is in the life cycle.
              reason:
                description: Why, in one word.
                type: string
              message:
                description: Why, in a sentence.
                type: string
              lastTransitionTime:
                description: When the phase began.
                format: date-time
                type: string
              startedAt:
                format: date-time
                type: string
                description: When it went ahead. Budgets count these.
              appliedAtStep:
                type: integer
                description: The first step that ran with it, counted from 0.
              result:
                properties:
                  stepMs:
                    description: The step time measured with the remedy.
                    type: integer
                  withoutRemedyMs:
                    description: 'What the old setting would give now: a trial of the ring, or else an
                      estimate.'
                    type: integer
                required:
                - stepMs
                - withoutRemedyMs
                type: object
                description: What verification measured.
            required:
            - phase
            - reason
            - message
            - lastTransitionTime
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - spec
        type: object
