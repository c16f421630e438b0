# Only for the lab, whose nodes share one disk. First: mkdir -m 777 /tmp/paceline-checkpoints
apiVersion: v1
kind: PersistentVolume
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Mi}
  hostPath: {path: /tmp/paceline-checkpoints, type: Directory}
