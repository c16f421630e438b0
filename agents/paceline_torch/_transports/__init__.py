"""How tensors cross the link to one neighbouring stage."""
