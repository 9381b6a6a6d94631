"""Hosts, groups, hardware profiles and waivers."""
