"""The `launch` command: configuration, one process per job, sweeps and reports."""
