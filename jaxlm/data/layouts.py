from jaxlm.data.packing import Layout, Tape, evaluation_batches  # noqa: F401  SHIM
