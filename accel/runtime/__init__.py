"""Running kernels and tasks in other processes: workers, pools of them, and Dask."""
