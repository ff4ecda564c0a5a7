from jaxlm.evaluation.inside import logits_of as logits_of  # SHIM
