# kubectl apply -k examples/pipeline
resources: [job.yaml]
configMapGenerator:
  - name: pipeline-code
    files: [train.py, pacing.py]
generatorOptions:
  disableNameSuffixHash: true
