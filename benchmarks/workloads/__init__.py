"""One module per command-line workload name. `run_workload(options)` returns a report.Table."""
