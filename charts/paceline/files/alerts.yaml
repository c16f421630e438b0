groups:
  - name: paceline
    rules:
      - alert: PacelineJobHangs
        expr: max by (namespace, trainingjob, node) (paceline_job_finding_cost_seconds{kind="Hang"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} stands still."
          description: "Run: paceline explain {{ $labels.trainingjob }} -n {{ $labels.namespace }}"
      - alert: PacelineJobDegraded
        expr: max by (namespace, trainingjob) (paceline_job_health{health="Degraded"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} is slow, and nothing repairs it."
          description: "Run: paceline explain {{ $labels.trainingjob }} -n {{ $labels.namespace }}"
      - alert: PacelineBudgetSpent
        expr: max by (namespace, trainingjob) (paceline_job_budget_spent) == 1
        labels: {severity: critical}
        annotations:
          summary: "A remedy has used up its budget on {{ $labels.namespace }}/{{ $labels.trainingjob }}."
          description: "Run: paceline explain {{ $labels.trainingjob }} -n {{ $labels.namespace }}"
      - alert: PacelineBreakerOpen
        expr: paceline_breaker_open == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Paceline's breaker is open, so no remedy starts on any job.
          description: "`paceline status -A` says why."
      - alert: PacelineObjectUnreadable
        expr: max by (kind) (paceline_unreadable_objects) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The operator skips a {{ $labels.kind }} that it cannot read."
          description: Its log names the object and the field. A later release may have written it.
      - alert: PacelineTelemetryLost
        # A job that never sent any has no baseline, and raises nothing.
        expr: >-
          max by (namespace, trainingjob) (paceline_job_health{health="Unknown"}) == 1
          and on (namespace, trainingjob) paceline_job_baseline_step_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has gone silent."
          description: The job may hang, or an agent on one of its nodes may be down.
      - alert: PacelineNodeSuspect
        expr: max by (node) (paceline_node_suspect) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} slows the jobs that run on it."
          description: "Run: paceline nodes"
      - alert: PacelineLinkFailing
        expr: max by (agent_node, port, trouble) (paceline_port_trouble{trouble=~"bad cable|down-trained link"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.port }} on {{ $labels.agent_node }} shows signs of a {{ $labels.trouble }}."
          description: Run `paceline-agent nics` in that node's agent.
      - alert: PacelinePathBad
        expr: paceline_path_bad == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Path {{ $labels.path }} of Fabric {{ $labels.fabric }} is bad."
          description: Jobs may have been moved off it. `paceline fabric` gives the evidence.
      - alert: PacelineRepairHeld
        expr: paceline_path_held == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Jobs that are only watched keep all others on the bad path {{ $labels.path }}."
          description: "Run: paceline fabric {{ $labels.fabric }}"
      - alert: PacelineFabricNotReady
        expr: paceline_fabric_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Fabric {{ $labels.fabric }} cannot move traffic."
          description: Its Ready condition names the cause.
      - alert: PacelineAgentCannotReport
        expr: sum by (agent_node) (rate(paceline_agent_reports_total{result="failed"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.agent_node }} cannot reach the operator."
          description: Its log says why.
      - alert: PacelineOperatorDown
        expr: absent(paceline_reconcile_errors_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Paceline's operator is not being scraped.
          description: Running jobs train on, but none is started, restarted or repaired.
