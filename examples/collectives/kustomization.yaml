# kubectl apply -k examples/collectives
# The pipeline's TrainingJob, under another name and with another script.
resources: [../pipeline]
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: collectives}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/train_collectives.py]}
      - {op: replace, path: /spec/template/spec/volumes/0/configMap/name, value: collectives-code}
configMapGenerator:
  - name: collectives-code
    files: [train_collectives.py]
generatorOptions:
  disableNameSuffixHash: true
