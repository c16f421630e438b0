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
    - name: ReplanPipeline
      type: string
      jsonPath: .spec.remedies.replanPipeline.mode
      priority: 0
    - name: ReweightPaths
      type: string
      jsonPath: .spec.remedies.reweightPaths.mode
      priority: 0
    - name: InNetworkReduction
      type: string
      jsonPath: .spec.remedies.inNetworkReduction.mode
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: Thresholds and remedy modes for the jobs that name it. An edit applies to running
          jobs.
        properties:
          metadata:
            type: object
          spec:
            properties:
              slowdownThreshold:
                default: 10%
                description: How far above its healthy time a step must be to count as slow.
                maxLength: 16
                type: string
                x-kubernetes-validations:
                - message: must be a percentage from 1% to 999%, as 15%
                  rule: self.matches('^[1-9][0-9]{0,2}([.][0-9]{1,2})?%$')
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
              hangSeconds:
                default: 600
                description: How long live ranks may go without a step or a collective. Allow for checkpoints.
                maximum: 86400
                minimum: 10
                type: integer
              remedies:
                properties:
                  replanPipeline:
                    properties:
                      mode:
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        enum: &id001
                        - 'Off'
                        - Observe
                        - Approve
                        - Auto
                        - false
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    default: {}
                    description: Reorder the pipeline's operations to hide a slow link.
                  reweightPaths:
                    properties:
                      mode:
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        enum: *id001
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    default: {}
                    description: Move traffic off a Fabric's bad path. The strictest mode among the jobs
                      moved decides.
                  inNetworkReduction:
                    properties:
                      mode:
                        default: Auto
                        description: '`Off` proposes nothing. `Observe` only proposes. `Approve` waits
                          for the Remediation''s `spec.approved`. `Auto` acts. `Off` and `Observe` also
                          withdraw a remedy in force.'
                        enum: *id001
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    default: {}
                    description: Sum a DDP job's gradients in a Fabric's aggregators or switches.
                type: object
                default: {}
                description: A mode for each remedy.
            type: object
            default: {}
          apiVersion:
            type: string
          kind:
            type: string
        type: object
