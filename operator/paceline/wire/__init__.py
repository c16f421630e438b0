"""What crosses a process boundary. Standard library only, because training images import it.

Readers ignore unknown keys, so a field with a default can be added without a new version.
"""
