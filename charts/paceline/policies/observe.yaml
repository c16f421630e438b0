# Finds faults and proposes remedies, and changes nothing. Its recordings are the best to tune on.
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: observe
spec:
  remedies:
    replanPipeline: {mode: Observe}
    reweightPaths: {mode: Observe}
    inNetworkReduction: {mode: Observe}
    rebalanceBatch: {mode: Observe}
    reorderRing: {mode: Observe}
    multipath: {mode: Observe}
    reconnect: {mode: Observe}
    evacuate: {mode: Observe}
