"""Shows that a job cannot tell that Paceline is there.

A seed gives a training program (`programs`). It runs twice, side by side: once on stock torch, and
once instrumented and sent remedies (`trial`). All that the two jobs can see must be the same
(`comparison`). Paceline is reached only as in a pod: through its sitecustomize, its variables, the
directive's file, its records and its public functions.

    pytest tests/transparency                   a few programs that hold every part and remedy
    pytest tests/transparency --seeds 0-499     a long run
    pytest tests/transparency --seeds 17        one program again
"""
