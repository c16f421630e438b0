# Lets a fault of a few steps pass.
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata:
  name: patient
spec:
  persistence: {steps: 10}
