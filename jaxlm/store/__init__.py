"""What a run keeps on disk: its workdir, its checkpoints, and the migration of older formats."""
