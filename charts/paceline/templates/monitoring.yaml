{{- define "paceline.monitoringMetadata" -}}
name: {{ include "paceline.name" . }}
namespace: {{ .Release.Namespace }}
labels: {{- include "paceline.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "paceline.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # Or `namespace` would be the operator's, and not the job's.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: agent_node}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "paceline.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "paceline.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  paceline.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
