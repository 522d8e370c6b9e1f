"""`accel bench`: judge a kernel on a workload, then time it beside its peers and the hardware's limit."""
