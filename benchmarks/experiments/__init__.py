"""The accuracy experiments that `debiasing.py` runs."""
