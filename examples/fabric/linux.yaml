# The lab's multi-homed nodes. Install the chart with drivers.linux.enabled=true.
apiVersion: paceline.dev/v1alpha1
kind: Fabric
metadata:
  name: lab
spec:
  driver: linux
  strategy: Flow
  paths:
    - {name: spine-1, uplink: spine-1}
    - {name: spine-2, uplink: spine-2}
    - {name: spine-3, uplink: spine-3}
    - {name: spine-4, uplink: spine-4}
  nodes:
    - {name: node-1, addresses: [10.80.1.2], group: 101}
    - {name: node-2, addresses: [10.80.2.2], group: 102}
    - {name: node-3, addresses: [10.80.3.2], group: 103}
    - {name: node-4, addresses: [10.80.4.2], group: 104}
  probes:
    packetBytes: 8000 # the lab has jumbo frames
  limits:
    minPaths: 2
