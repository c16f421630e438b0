# Hugging Face's Trainer under DDP, on two nodes of eight GPUs.
apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: trainer
spec:
  nodes: 2
  processesPerNode: 8
  instrument: true
  template:
    spec:
      containers:
        - name: trainer
          # Your own image, with torch, transformers and accelerate. It needs nothing of Paceline's.
          image: registry.example.com/transformers:latest
          command: [torchrun, /app/train_language_model.py]
          args: [--output_dir=/tmp/out, --max_steps=10000, --bf16, --save_strategy=no]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: code, mountPath: /app}
      volumes:
        - {name: code, configMap: {name: trainer-code}}
