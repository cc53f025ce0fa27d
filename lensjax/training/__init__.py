"""Training and evaluating models, one at a time or as whole studies."""
