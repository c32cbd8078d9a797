"""Trees, gradients, states and optimizers, and the planning that joins them to a back end."""
