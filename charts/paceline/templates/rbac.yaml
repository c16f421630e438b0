{{- $name := include "paceline.operator" . }}
{{- define "paceline.operatorSubject" -}}
subjects:
  - {kind: ServiceAccount, name: {{ include "paceline.operator" . }}, namespace: {{ .Release.Namespace }}}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
---
# What it needs across the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules:
  - apiGroups: [paceline.dev]
    resources: [stragglerpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  # To tell whether a spare node has the devices that a job claims.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list]
  # It cannot edit a NodeRecord's spec, and so cannot clear a node.
  - apiGroups: [paceline.dev]
    resources: [noderecords]
    verbs: [list, watch, create, delete]
  - apiGroups: [paceline.dev]
    resources: [noderecords/status]
    verbs: [update]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  {{- if .Values.primary }}
  # Patch: a finalizer keeps a Fabric until its paths are restored.
  - apiGroups: [paceline.dev]
    resources: [fabrics]
    verbs: [list, watch, patch]
  - apiGroups: [paceline.dev]
    resources: [fabrics/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # A suspect node gets a condition.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- if dig "suspectNodes" "taint" false .Values.defaultPolicy }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
{{ include "paceline.operatorSubject" . }}
---
# What it needs in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-brakes]
    verbs: [get, patch]
  # List: to find the aggregators. Patch: the leader labels its pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list{{ if gt (int .Values.operator.replicas) 1 }}, patch{{ end }}]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  # In case its Lease is deleted. The right to create cannot be tied to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
{{ include "paceline.operatorSubject" . }}
---
# What it needs wherever it runs jobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-jobs
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules:
  # Delete: for ttlAfterFinished.
  - apiGroups: [paceline.dev]
    resources: [trainingjobs]
    verbs: [list, watch, delete]
  # It cannot edit a Remediation's spec, and so cannot approve its own proposals.
  - apiGroups: [paceline.dev]
    resources: [remediations]
    verbs: [list, watch, create, delete]
  # Finalizers: the right that blockOwnerDeletion asks for. None is ever added.
  - apiGroups: [paceline.dev]
    resources: [trainingjobs/status, remediations/status, trainingjobs/finalizers]
    verbs: [update]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, delete]
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [get, create, delete]
  # Patch: a directive is an annotation, and a pod is stopped by its deadline.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # List: only an Event says why a Job's pods are refused.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
{{- range $namespace := .Values.namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "ClusterRoleBinding" "RoleBinding" (empty $namespace) }}
metadata:
  name: {{ $name }}-jobs
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-jobs}
{{ include "paceline.operatorSubject" $ }}
{{- end }}
