{{- if not .Values.tls.existingSecret }}
{{- $name := include "paceline.tlsSecret" . }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
data:
{{- with lookup "v1" "Secret" .Release.Namespace $name }}
  {{- toYaml .data | nindent 2 }}
{{- else }}
  {{- $ca := genCA "paceline-ca" 3650 }}
  {{- $cert := genSignedCert "paceline-operator" nil (list (include "paceline.host" .)) 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $cert.Cert }}
  tls.key: {{ b64enc $cert.Key }}
{{- end }}
{{- end }}
