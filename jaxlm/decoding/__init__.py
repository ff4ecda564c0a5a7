"""One decoder for every family: logit rules, sampling and beam search in a compiled loop."""
