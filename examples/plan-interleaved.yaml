# paceline plan examples/plan-interleaved.yaml
# Interleaved 1F1B with two stages on each of two ranks, and whole backward passes.
stages: 4
ranks: 2
microbatches: 16
forward_ms: 20
backward_ms: 40
link_delay_ms: 60
max_activations: 10
