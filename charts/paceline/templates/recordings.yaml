{{- with .Values.recordings.volume }}
{{- if and .enabled (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "paceline.name" $ }}-recordings
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ include "paceline.recordingsSize" $ }}
{{- end }}
{{- end }}
