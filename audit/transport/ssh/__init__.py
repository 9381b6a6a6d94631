"""The built-in SSH client: Fabric and Paramiko, made to behave as OpenSSH does."""
