{{- if .Values.primary }}
# Before the operator goes, it must put back every route and switch that it has changed.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "paceline.name" . }}-release
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: {{ include "paceline.operator" . }}
      {{- include "paceline.operatorPod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: release
          {{- include "paceline.image" . | nindent 10 }}
          {{- include "paceline.confinement" list | nindent 10 }}
          command: [paceline, fabric, --release]
          resources: {{ toJson .Values.operator.resources }}
{{- end }}
