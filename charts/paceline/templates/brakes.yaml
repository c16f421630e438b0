# It has no data here, so an upgrade neither ends a pause nor closes the breaker.
apiVersion: v1
kind: ConfigMap
metadata:
  name: paceline-brakes
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
