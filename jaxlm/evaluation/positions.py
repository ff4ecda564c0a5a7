from jaxlm.evaluation.dataset import stretched as stretched  # SHIM
