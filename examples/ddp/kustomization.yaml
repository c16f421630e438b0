# kubectl apply -k examples/ddp
# The pipeline's TrainingJob, under another name and with another script.
resources: [../pipeline]
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: ddp}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/train_ddp.py, --steps=5000]}
      - {op: replace, path: /spec/template/spec/volumes/0/configMap/name, value: ddp-code}
configMapGenerator:
  - name: ddp-code
    files: [train_ddp.py]
generatorOptions:
  disableNameSuffixHash: true
