# Llama 3 8B in torchtitan 0.2.2 on four nodes of eight GPUs: a pipeline across the nodes, and FSDP
# within each. kubectl apply -f examples/torchtitan/job.yaml
apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: torchtitan
spec:
  nodes: 4
  processesPerNode: 8
  instrument: true
  template:
    spec:
      containers:
        - name: trainer
          # Your own image, with torch and torchtitan. It needs nothing of Paceline's.
          image: registry.example.com/torchtitan:0.2.2
          command: [torchrun, -m, torchtitan.train]
          args:
            - --model.name=llama3
            - --model.flavor=8B
            - --model.hf_assets_path=/data/Llama-3.1-8B
            - --training.dataset=c4
            - --training.local_batch_size=16
            - --training.seq_len=8192
            - --parallelism.pipeline_parallel_degree=4
            - --parallelism.pipeline_parallel_schedule=Interleaved1F1B
            - --checkpoint.enable
            - --job.dump_folder=/data/run
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        # It holds the tokenizer, and takes the checkpoints from which a restart resumes.
        - {name: data, persistentVolumeClaim: {claimName: torchtitan}}
