"""The methods that AUGI and BayesVQA are compared with, one per module."""
