# The chart turns this into Grafana's JSON.
uid: paceline
title: Paceline
schemaVersion: 39
time: {from: now-3h, to: now}
refresh: 30s
templating:
  list:
    - {name: source, label: Data source, type: datasource, query: prometheus}
    - name: job
      label: Job
      type: query
      datasource: &source {type: prometheus, uid: $source}
      query: label_values(paceline_job_health, trainingjob)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
panels:
  - title: Step time
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        expr: paceline_job_step_seconds{trainingjob=~"$job"}
        legendFormat: "{{namespace}}/{{trainingjob}}"
      - refId: B
        expr: paceline_job_baseline_step_seconds{trainingjob=~"$job"}
        legendFormat: "{{trainingjob}} when healthy"
  - title: What each finding costs a step
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        expr: paceline_job_finding_cost_seconds{trainingjob=~"$job"}
        legendFormat: "{{trainingjob}}: {{kind}} {{node}}"
  - title: Running jobs by health
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        expr: sum by (health) (paceline_job_health{trainingjob=~"$job"})
        legendFormat: "{{health}}"
  - title: Remediations entering a phase, an hour
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        expr: sum by (remedy, phase) (increase(paceline_remediation_transitions_total[1h]))
        legendFormat: "{{remedy}} {{phase}}"
  - title: Busiest ports, sending
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps, min: 0}}
    targets:
      - refId: A
        expr: topk(16, paceline_port_bytes_per_second{direction="tx"})
        legendFormat: "{{agent_node}} {{port}}"
  - title: Ports with signs of trouble
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        expr: paceline_port_trouble == 1
        legendFormat: "{{agent_node}} {{port}}: {{trouble}}"
  - title: Telemetry lines a second
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        expr: sum by (result) (rate(paceline_agent_lines_total[5m]))
        legendFormat: "{{result}}"
  - title: Reports a second
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        expr: sum by (result) (rate(paceline_reports_total[5m]))
        legendFormat: "{{result}}"
  - title: Nodes by the GPU-hours that they have cost
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 24, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        expr: topk(16, paceline_node_gpu_hours_lost)
        legendFormat: "{{node}}"
