"""Offline analysis of saved Inspector logs. It needs no cluster."""
