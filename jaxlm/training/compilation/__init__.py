"""A step for given devices: autotuning its kernels, compiling it, and the dry run."""
