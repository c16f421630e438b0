commands:
  paceline.cli:
    analyze: [--html, --json, --parquet, --sql, paths]
    approve: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace,
      -A, -n, -o, job, remediation]
    attach: [--container, --context, --filename, --inspector, --kubeconfig, --namespace, --patch, -f,
      -n, owner]
    credentials: [--aggregator-secret, --all-namespaces, --context, --host, --kubeconfig, --namespace,
      --paceline-namespace, --tls-secret, -A, -n]
    doctor: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace, -A,
      -n, -o]
    explain: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace,
      -A, -n, -o, job]
    fabric: [--all-namespaces, --context, --json, --kubeconfig, --namespace, --output, --paceline-namespace,
      --release, -A, -n, -o, name]
    operator: [--address, --agent-account, --aggregator-key, --breaker-jobs, --breaker-minutes, --breaker-percent,
      --breaker-reverts, --fabrics, --frr-allow, --frr-credentials, --metrics-port, --prometheus-credentials,
      --prometheus-timeout, --prometheus-url, --recordings, --recordings-job-mib, --recordings-mib, --report-port,
      --tls-cert, --tls-key, --watch, --webhook-credentials]
    pause: [--all, --all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace,
      -A, -n, -o, job]
    plan: [--json, --svg, file]
    record: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace, -A,
      -n, -o, job]
    reject: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace, -A,
      -n, -o, job, remediation]
    render: [--namespace, -n, file]
    replay: [--against, --json, --policy, paths]
    resume: [--all, --all-namespaces, --breaker, --context, --kubeconfig, --namespace, --output, --paceline-namespace,
      -A, -n, -o, job]
    revert: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace, -A,
      -n, -o, job, remediation]
    status: [--all-namespaces, --context, --kubeconfig, --namespace, --output, --paceline-namespace, --watch,
      -A, -n, -o, -w, job]
  paceline_agent.cli:
    aggregate: [--address, --jobs, --key-file, --metrics-port, --port, --stall-seconds, --window]
    nics: [--ethtool, --json, --sysfs]
    run: [--ca-file, --metrics-address, --metrics-port, --operator-url, --period, --pods-dir, --routes-dir,
      --token-file]
  paceline_lab.cli:
    aggregator: []
    demo: [--local, --scenario, --summary]
    down: []
    fault: []
    load: [archive]
    tools: []
    up: [--leaves]
exports:
  paceline.api:
    Fabric: [metadata, spec, status]
    RESOURCES: []
    Remediation: [metadata, spec, status]
    StragglerPolicy: [metadata, spec]
    TrainingJob: [metadata, spec, status]
  paceline.pipeline:
    Gaps: [activations, gradients]
    Operation: []
    Order: []
    PlanError: []
    Problem: [microbatches, forward_ms, backward_ms, weight_ms, link_delay_ms, link_gap_ms, max_activations]
    Slot: [operation, microbatch, start_ms, end_ms]
    adaptra: [problem]
    lower_bound: [problem]
    makespan: [problem, order]
    numbered: [operations]
    one_f_one_b_ms: [problem]
    pairings: [shape, order]
    peak_activations: [operations]
    plan: [problem, effort]
    slack: [order]
    slack_needed: [problem]
    timetable: [problem, order]
    validate: [problem, order]
    zero_bubble: [problem]
  paceline_torch:
    AdaptiveSchedule: [stage, n_microbatches, loss_fn, args, max_activations, kwargs]
    adapt_reduction: [model, bits, collnet]
    observe: [optimizer, checkpoint]
