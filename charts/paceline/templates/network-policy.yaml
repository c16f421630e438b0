{{- with .Values.networkPolicy }}{{ if .enabled }}
{{- range $part, $port := dict "operator" "reports" "aggregator" "sums" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paceline.name" $ }}-{{ $part }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "paceline.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $part }}
  policyTypes: [Ingress]
  ingress:
    {{- range $each := list $port "metrics" }}
    - ports: [{port: {{ $each }}, protocol: TCP}]
      {{- with index $.Values.networkPolicy (printf "%sFrom" $each) }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}{{ end }}
