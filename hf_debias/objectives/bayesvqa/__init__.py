"""BayesVQA: training with an energy-guided random perturbation of the joint hidden states."""
