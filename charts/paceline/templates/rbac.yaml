apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "paceline.operator" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "paceline.operator" . }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules:
  - apiGroups: [paceline.dev]
    resources: [trainingjobs, stragglerpolicies]
    verbs: [list, watch]
  # Patch: a finalizer keeps a Fabric until its paths are restored.
  - apiGroups: [paceline.dev]
    resources: [fabrics]
    verbs: [list, watch, patch]
  - apiGroups: [paceline.dev]
    resources: [fabrics/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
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
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, delete]
  # Patch: the directive is an annotation.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "paceline.operator" . }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "paceline.operator" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "paceline.operator" . }}
    namespace: {{ .Release.Namespace }}
