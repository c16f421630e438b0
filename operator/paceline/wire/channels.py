"""The names by which the operator, the agent and the training process find one another."""

JOB_UID_ENV = "PACELINE_JOB_UID"
ATTEMPT_ENV = "PACELINE_ATTEMPT"
TELEMETRY_DIR_ENV = "PACELINE_TELEMETRY_DIR"
DIRECTIVE_FILE_ENV = "PACELINE_DIRECTIVE_FILE"
MAX_ACTIVATIONS_ENV = "PACELINE_MAX_ACTIVATIONS"

TELEMETRY_VOLUME = "paceline-telemetry"
STEPS_SUFFIX = ".steps.jsonl"
PULSES_SUFFIX = ".pulses.jsonl"
LIFELINE_SUFFIX = ".lifeline"
INSPECTOR_SUFFIX = ".log"
DIRECTIVE_ANNOTATION = "paceline.dev/directive"
CHECKPOINT_ANNOTATION = "paceline.dev/checkpoint"
CHECKPOINT_FILE = "checkpoint.json"
"""Beside the directive's."""

BOOTSTRAP_FOLDER = "paceline_torch/_bootstrap"
"""Within the library. First on PYTHONPATH, it turns Paceline on in any program."""

REPORT_ROUTE = "/v1/reports"
TOKEN_AUDIENCE = "paceline.dev"
