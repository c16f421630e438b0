"""What goes out: directives to the training processes."""
