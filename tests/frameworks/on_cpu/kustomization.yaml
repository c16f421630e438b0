# torchtitan as a TrainingJob on the lab: the pipeline example's pod, with another command.
resources: [../../../examples/pipeline]
configMapGenerator:
  - name: pipeline-code
    behavior: replace
    files: [sitecustomize.py, torchtitan_on_cpu.py, torchtitan.toml, tokenizer.json, tokenizer_config.json]
generatorOptions:
  disableNameSuffixHash: true
patches:
  - target: {kind: TrainingJob}
    patch: |
      - {op: add, path: /spec/maxActivations, value: 10}
      - op: replace
        path: /spec/template/spec/containers/0/command
        value: [torchrun, -m, torchtitan.train, --job.config_file=/app/torchtitan.toml,
                --model.hf_assets_path=/app, --job.dump_folder=/scratch]
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: FORWARD_MS, value: "20"}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: HOME, value: /scratch}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: USER, value: trainer}}
