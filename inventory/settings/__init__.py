"""The sections of an inventory."""
