"""Which value of its graph each of Inductor's kernels writes, and how to see those values as the kernels run."""
