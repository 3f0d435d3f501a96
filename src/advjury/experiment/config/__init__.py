"""Reading an experiment's settings. `read.read_config` turns them into a `Config`."""
