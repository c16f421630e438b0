# For jobs with steady steps that resume from a checkpoint. It acts sooner, and restarts unasked.
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: aggressive
spec:
  slowdownThreshold: 5%
  persistence: {steps: 2}
  leastGain: 3%
  hangTimeout: 5m
  remedies:
    replanPipeline: {mode: Auto}
    reweightPaths: {mode: Auto}
    inNetworkReduction: {mode: Auto}
    rebalanceBatch: {mode: Auto}
    reorderRing: {mode: Auto}
    multipath: {mode: Auto}
    reconnect: {mode: Auto}
    evacuate:
      mode: Auto
      restartCost: 2m
      cooldown: 10m
      budget: {actions: 6, per: 1d}
