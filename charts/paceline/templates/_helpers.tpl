{{- define "paceline.name" -}}
{{- ternary .Release.Name (printf "%s-paceline" .Release.Name) (contains "paceline" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "paceline.operator" -}}{{ include "paceline.name" . }}-operator{{- end }}
{{- define "paceline.agent" -}}{{ include "paceline.name" . }}-agent{{- end }}
{{- define "paceline.host" -}}{{ include "paceline.operator" . }}.{{ .Release.Namespace }}.svc{{- end }}

{{- define "paceline.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "paceline.name" .)) }}
{{- end }}

{{- define "paceline.aggregatorSecret" -}}
{{ .Values.aggregator.existingSecret | default (printf "%s-aggregator" (include "paceline.name" .)) }}
{{- end }}

{{- define "paceline.selector" -}}
app.kubernetes.io/name: paceline
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "paceline.labels" -}}
{{ include "paceline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "paceline.imageName" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{- define "paceline.image" -}}
image: {{ include "paceline.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the capabilities to add. */}}
{{- define "paceline.confinement" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: {{ toJson . }}}
{{- end }}

{{/* Takes the root, and one part's values. */}}
{{- define "paceline.placement" -}}
{{- $root := first . }}{{ $part := last . -}}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $part.nodeSelector }}
tolerations: {{ toJson $part.tolerations }}
{{- with $part.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $root.Values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "paceline.operatorPod" -}}
{{ include "paceline.placement" (list . .Values.operator) }}
{{ include "paceline.nonRoot" . }}
  fsGroup: 65532
{{- end }}

{{/* With room for the file system's own use. */}}
{{- define "paceline.recordingsSize" -}}{{ div (mul .Values.recordings.totalMiB 5) 4 | add 64 }}Mi{{- end }}

{{- define "paceline.nonRoot" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}
