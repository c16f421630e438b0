# paceline plan examples/plan.yaml
name: a slow last link
stages: 4
microbatches: 24
forward_ms: 10
backward_ms: 10
weight_ms: 10
link_delay_ms: [0, 0, 60]
link_model: latency
max_activations: 8
