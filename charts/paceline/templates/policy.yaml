apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: default
  labels: {{- include "paceline.labels" . | nindent 4 }}
  annotations:
    # A hook, because its kind does not exist until this chart's CRDs are installed.
    helm.sh/hook: post-install,post-upgrade,post-rollback
spec: {{- toYaml .Values.defaultPolicy | nindent 2 }}
