"""The trainer: its options, the step, the loop, optimisers, the mesh, checkpoints and the workdir."""
