"""A module for each command, with `add_arguments` and `main`. Its docstring is its help."""
