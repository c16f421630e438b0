"""A training job in virtual time, under the real detectors, remedies and policy.

`SimulatedJob` speaks the library's protocol. Its two subclasses say only what happens in a step.
"""

from simulation.data_parallel import DataParallelJob
from simulation.job import STEPS_TO_FORGET
from simulation.pipeline import PipelineJob, plan, policy

__all__ = ["STEPS_TO_FORGET", "DataParallelJob", "PipelineJob", "plan", "policy"]
