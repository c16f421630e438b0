"""The node agent: tails the training pods' telemetry and reports it to the operator."""
