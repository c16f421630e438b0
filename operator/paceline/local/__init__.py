"""`paceline run`: the operator's loop around a command on this machine."""
