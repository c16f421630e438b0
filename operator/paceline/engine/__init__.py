"""One job's control loop, which the operator, `paceline run`, replay and analyze all call. Pure."""
