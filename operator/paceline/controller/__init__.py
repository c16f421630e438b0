"""The running operator: joins the job's life cycle, intake, policy and actuators."""
