"""Commands, each beside its parser."""
