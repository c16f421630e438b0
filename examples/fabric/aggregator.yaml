# The lab's nodes, and the aggregator that `paceline-lab aggregator` starts inside a spine.
apiVersion: paceline.dev/v1alpha1
kind: Fabric
metadata:
  name: lab
spec:
  nodes:
    - name: node-1
    - name: node-2
    - name: node-3
    - name: node-4
  aggregators:
    - name: spine-1
      address: 10.81.0.1
      linkMbps: 100000 # it has a port to each node
      sumMbps: 2000 # it shares its cores with the whole lab
