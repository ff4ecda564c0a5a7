"""Several devices and hosts: the mesh, data parallelism and FSDP."""
