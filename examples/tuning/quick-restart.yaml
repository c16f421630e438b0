# For a job that saves and restarts in seconds, as the lab's does.
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: quick-restart
spec:
  remedies:
    evacuate: {mode: Auto, restartCost: 20s}
