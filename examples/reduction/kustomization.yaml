# kubectl apply -k examples/reduction
# The pipeline's TrainingJob, under another name and with another script.
resources: [../pipeline]
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: reduction}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/train_reduction.py]}
      - {op: replace, path: /spec/template/spec/volumes/0/configMap/name, value: reduction-code}
configMapGenerator:
  - name: reduction-code
    files: [train_reduction.py]
generatorOptions:
  disableNameSuffixHash: true
