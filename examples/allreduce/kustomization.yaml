# kubectl apply -k examples/allreduce
# The pipeline's TrainingJob, under another name and with a script that knows nothing of Paceline.
resources: [../pipeline]
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: allreduce}
      - {op: remove, path: /spec/instrument}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/train_allreduce.py]}
      - {op: replace, path: /spec/template/spec/volumes/0/configMap/name, value: allreduce-code}
configMapGenerator:
  - name: allreduce-code
    files: [train_allreduce.py]
generatorOptions:
  disableNameSuffixHash: true
