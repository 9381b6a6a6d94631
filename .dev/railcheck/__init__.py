"""railcheck audits and hardens GPU and HPC clusters. The public API is `railcheck.checks.api`."""

__version__ = "0.1.0"
