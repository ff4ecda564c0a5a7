"""From files to batches: readers, sources, documents, tokens on disk, rows, batches."""
