"""Files, the terminal and progress bars."""
