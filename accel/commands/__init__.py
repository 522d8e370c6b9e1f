"""The commands, one a file. Each imports torch only once it runs, so that `--help` is quick."""
