{{- if .Values.primary }}
{{- range $path, $_ := .Files.Glob "policies/*.yaml" }}
{{- $preset := $.Files.Get $path | fromYaml }}
{{- $own := ternary $.Values.defaultPolicy dict (eq $preset.metadata.name "default") }}
---
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: {{ $preset.metadata.name }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
  annotations:
    # A hook, because its kind does not exist until this chart's CRDs are installed.
    helm.sh/hook: post-install,post-upgrade,post-rollback
spec: {{- mergeOverwrite $preset.spec (deepCopy $own) | toYaml | nindent 2 }}
{{- end }}
{{- end }}
