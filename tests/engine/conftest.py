from simulation.shortcuts import quick_simulations  # noqa: F401
