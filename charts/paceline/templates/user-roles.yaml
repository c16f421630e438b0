# For people. None is bound to anyone, and none is part of Kubernetes' own view, edit or admin.
{{- define "paceline.viewing" }}
  - apiGroups: [paceline.dev]
    resources: [trainingjobs, remediations, stragglerpolicies, fabrics, noderecords]
    verbs: [get, list, watch]
  # These two matter only in the operator's namespace.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-brakes]
    verbs: [get]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:{{ include "paceline.operator" . }}:reports"]
    verbs: [get]
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "paceline.name" . }}-viewer
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules: {{- include "paceline.viewing" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "paceline.name" . }}-editor
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules: {{- include "paceline.viewing" . }}
  - apiGroups: [paceline.dev]
    resources: [trainingjobs]
    verbs: [create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "paceline.name" . }}-approver
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules: {{- include "paceline.viewing" . }}
  - apiGroups: [paceline.dev]
    resources: [remediations]
    verbs: [update, patch]
