"""The remedies, each a plug-in of the runtime."""
