"""Running kernels and tasks in other processes: workers, pools of them, and Dask.

A worker is forked from a server that has imported torch but never touched a device, so a restart takes milliseconds.
`executor.py` calls the kernel there, and `memory.py` watches the memory around it. `module_state.py` and
`torch_settings.py` are what it takes over from its caller.
"""
