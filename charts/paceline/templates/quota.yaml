{{- $classes := list }}
{{- range list .Values.operator .Values.agent .Values.aggregator }}
{{- if hasPrefix "system-" .priorityClassName }}{{ $classes = append $classes .priorityClassName }}{{ end }}
{{- end }}
{{- with $classes }}
# GKE admits pods of these classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "paceline.operator" $ }}-critical-pods
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ uniq . | toJson }}}
{{- end }}
