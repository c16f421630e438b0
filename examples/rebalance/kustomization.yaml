# kubectl apply -k examples/rebalance
# The pipeline's TrainingJob, under another name and with another script.
resources: [../pipeline]
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: rebalance}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/train_balanced.py, --steps=5000]}
      - {op: replace, path: /spec/template/spec/volumes/0/configMap/name, value: rebalance-code}
configMapGenerator:
  - name: rebalance-code
    files: [train_balanced.py]
generatorOptions:
  disableNameSuffixHash: true
