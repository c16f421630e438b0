"""What a job's ranks do when asked: probe their links, or reroute a process group.

Nothing of Paceline's lies in the way of a collective until a directive asks for another route.
"""
