# Repairs a running job unasked, and restarts one only with approval.
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: default
spec:
  slowdownThreshold: 10%
  persistence: {steps: 3}
  leastGain: 5%
  remedies:
    replanPipeline: {mode: Auto}
    reweightPaths: {mode: Auto}
    inNetworkReduction: {mode: Auto}
    evacuate: {mode: Approve}
