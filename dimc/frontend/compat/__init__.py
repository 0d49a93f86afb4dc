"""What exists only so that code written for RETURNN runs: numbered axes, kinds of dims, devices and backends."""
