"""What training minimises. The step and validation know no other loss."""

from jaxlm.objectives.base import Loss, Objective, forward, starting_model
from jaxlm.objectives.next_token import NextToken, log_probs

__all__ = ["Loss", "NextToken", "Objective", "forward", "log_probs", "starting_model"]
