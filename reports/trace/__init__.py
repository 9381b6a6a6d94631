"""A job's explanation for the terminal and as a page."""
