"""What a DDP or FSDP2 job's ranks do when asked: probe their links, or reroute their collectives.

Nothing of Paceline's lies in the way of a collective until a directive asks for another route.
"""
