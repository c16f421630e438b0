{{- if .Values.primary }}
# Generated from the models in paceline.api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: noderecords.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Cluster
  names:
    kind: NodeRecord
    plural: noderecords
    singular: noderecord
    shortNames:
    - nrec
    categories:
    - paceline
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Suspect
      type: boolean
      jsonPath: .status.suspect
      priority: 0
    - name: Last clean
      type: date
      jsonPath: .status.lastCleanTime
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: The incidents of the node that has its name. The operator makes one at a node's first.
        properties:
          metadata:
            type: object
          spec:
            properties:
              clearedAt:
                format: date-time
                type: string
                description: Incidents that began before this no longer count. `paceline nodes clear`
                  sets it.
              suspect:
                maxLength: 256
                minLength: 1
                type: string
                description: An administrator's reason for taking the node as suspect. `paceline nodes
                  mark` sets it.
            type: object
            default: {}
          status:
            properties:
              suspect:
                description: Whether all jobs prefer other nodes. The Node's condition says the same.
                type: boolean
              reason:
                type: string
                description: Why it is suspect.
              taint:
                type: string
                description: '`Tainted`, or why it is not, if the policy asks for a taint.'
              lastCleanTime:
                format: date-time
                type: string
                description: When a job last ran healthily on it, to within ten minutes.
              incidents:
                description: The last few of each namespace, until they have faded.
                items:
                  properties:
                    namespace:
                      description: The job's.
                      type: string
                    job:
                      description: The TrainingJob.
                      type: string
                    kind:
                      enum:
                      - Network
                      - Compute
                      - Hang
                      type: string
                      description: The finding's.
                    part:
                      type: string
                      description: The GPU, port, path or ranks at fault.
                    peer:
                      type: string
                      description: The node at the other end of a slow link. Either may be at fault, so
                        it does not count.
                    witnessed:
                      description: Whether an agent or DCGM saw it too. The job's own telemetry could
                        be forged.
                      type: boolean
                    evacuated:
                      description: Whether the job left the node for it.
                      type: boolean
                    began:
                      description: When the fault began.
                      format: date-time
                      type: string
                    until:
                      format: date-time
                      type: string
                      description: When it ended, or the job left.
                    gpuHours:
                      description: What it had cost by `asOf`. An estimate, at one GPU a rank.
                      type: number
                    gpusLost:
                      description: The rate at which that grows while it lasts.
                      type: number
                    asOf:
                      description: When the cost was last brought up to date.
                      format: date-time
                      type: string
                  required:
                  - namespace
                  - job
                  - kind
                  - began
                  - asOf
                  type: object
                type: array
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        type: object
{{- end }}
