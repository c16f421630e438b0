"""Finds faults in any job from its operations' times alone. Used live and offline.

In a synchronous job, every rank's step is equally long, and is its own work plus its time in
operations. So a late rank is the one whose time in operations did *not* rise, however far the
waiting has spread. And if all ranks' time rose, with nobody late, the transfers are slow.
"""
