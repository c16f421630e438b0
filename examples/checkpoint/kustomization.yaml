# kubectl apply -k examples/checkpoint
# The pipeline's TrainingJob, on three nodes, with another script and a volume that they share.
resources: [../pipeline, claim.yaml]
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: checkpoint}
      - {op: replace, path: /spec/nodes, value: 3}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/train_resumable.py, --folder=/checkpoints, --steps=5000]}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: checkpoints, mountPath: /checkpoints}}
      - {op: replace, path: /spec/template/spec/volumes/0/configMap/name, value: checkpoint-code}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}}
configMapGenerator:
  - name: checkpoint-code
    files: [train_resumable.py]
generatorOptions:
  disableNameSuffixHash: true
