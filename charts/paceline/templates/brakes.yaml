# It has no data here, so an upgrade neither ends a pause nor closes the breaker.
apiVersion: v1
kind: ConfigMap
metadata:
  name: paceline-brakes
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "paceline.name" . }}-brakes
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-brakes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "paceline.name" . }}-brakes
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "paceline.name" . }}-brakes
subjects:
  - kind: ServiceAccount
    name: {{ include "paceline.operator" . }}
    namespace: {{ .Release.Namespace }}
