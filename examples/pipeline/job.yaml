apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: pipeline
spec:
  nodes: 4
  processesPerNode: 1
  instrument: true
  # An ordinary pod template. This one passes the `restricted` Pod Security level.
  template:
    metadata:
      labels: {app: pipeline}
    spec:
      containers:
        - name: trainer
          # Any image with torch. The lab's nodes have this one.
          image: paceline-trainer:0.1.0
          # Paceline tells torchrun the node count, this node's rank and where to meet.
          command: [torchrun, /app/train.py, --steps=1000]
          env:
            - {name: OMP_NUM_THREADS, value: "1"}
            - {name: TMPDIR, value: /scratch}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: code, mountPath: /app}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: code, configMap: {name: pipeline-code}}
        - {name: scratch, emptyDir: {}}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      # One stage a node, so that every link crosses the network.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: pipeline}
