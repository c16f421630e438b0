# kubectl apply -k examples/trainer
resources: [job.yaml]
configMapGenerator:
  - name: trainer-code
    files: [train_language_model.py]
generatorOptions:
  disableNameSuffixHash: true
