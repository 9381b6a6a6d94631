"""Ansible inventories, INI and YAML."""
