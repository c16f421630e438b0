# The lab's single-homed nodes, after `paceline-lab up --leaves`. See docs/path-drivers.md.
apiVersion: paceline.dev/v1alpha1
kind: Fabric
metadata:
  name: lab
spec:
  driver: frr
  paths:
    - {name: spine-1, frr: {host: 10.77.0.1, port: 2201}}
    - {name: spine-2, frr: {host: 10.77.0.1, port: 2202}}
    - {name: spine-3, frr: {host: 10.77.0.1, port: 2203}}
    - {name: spine-4, frr: {host: 10.77.0.1, port: 2204}}
  nodes:
    - {name: node-1, leaf: leaf-1, addresses: [10.81.1.2, 10.82.1.2, 10.83.1.2, 10.84.1.2]}
    - {name: node-2, leaf: leaf-2, addresses: [10.81.2.2, 10.82.2.2, 10.83.2.2, 10.84.2.2]}
    - {name: node-3, leaf: leaf-1, addresses: [10.81.3.2, 10.82.3.2, 10.83.3.2, 10.84.3.2]}
    - {name: node-4, leaf: leaf-2, addresses: [10.81.4.2, 10.82.4.2, 10.83.4.2, 10.84.4.2]}
  probes:
    packetBytes: 8000 # the lab has jumbo frames
  limits:
    minPaths: 2
