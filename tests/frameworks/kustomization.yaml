# parallel_job.py as a TrainingJob on the lab: the pipeline example's pod, with another command.
resources: [../../examples/pipeline]
configMapGenerator:
  - name: pipeline-code
    behavior: replace
    files:
      - parallel_job.py
      - on_cpu/sitecustomize.py
      - on_cpu/deepspeed_on_cpu.py
      - on_cpu/megatron_on_cpu.py
generatorOptions:
  disableNameSuffixHash: true
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: replace, path: /metadata/name, value: frameworks}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [torchrun, /app/parallel_job.py]}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: HOME, value: /scratch}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: USER, value: trainer}}
