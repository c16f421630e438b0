apiVersion: v2
name: paceline
description: Finds stragglers in training jobs and repairs the running job
type: application
version: 0.1.0
appVersion: 0.1.0
# An agent's token names its node by default from 1.30, and a Job waits for its pods to stop from 1.31.
kubeVersion: ">=1.31.0-0"
