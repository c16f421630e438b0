{{- /* Random values in a template would differ at every render, and so at every GitOps sync. */}}
{{- $missing := list }}
{{- range $part := list "tls" "aggregator" }}
  {{- $secret := include (printf "paceline.%sSecret" $part) $ }}
  {{- if not (or (index $.Values $part "existingSecret") (lookup "v1" "Secret" $.Release.Namespace $secret)) }}
    {{- $missing = append $missing (printf "--%s-secret=%s" $part $secret) }}
  {{- end }}
{{- end }}
{{- $name := printf "%s-credentials" (include "paceline.name" .) }}

{{- define "paceline.credentialsMetadata" -}}
name: {{ include "paceline.name" . }}-credentials
namespace: {{ .Release.Namespace }}
labels: {{- include "paceline.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- if $missing }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "paceline.credentialsMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "paceline.credentialsMetadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "paceline.credentialsMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "paceline.credentialsMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    spec:
      serviceAccountName: {{ $name }}
      {{- include "paceline.operatorPod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: credentials
          {{- include "paceline.image" . | nindent 10 }}
          {{- include "paceline.confinement" list | nindent 10 }}
          command:
            - paceline
            - credentials
            - --namespace={{ .Release.Namespace }}
            - --host={{ include "paceline.host" . }}
            {{- range $missing }}
            - {{ . }}
            {{- end }}
          resources: {{ toJson .Values.operator.resources }}
{{- end }}
