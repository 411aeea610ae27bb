"""Judges each buffer that a compiled kernel writes, while the kernels run."""
