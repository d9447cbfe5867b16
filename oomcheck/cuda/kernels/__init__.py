"""The rules, with a file for each family of operators. `cuda/rules.py` says what a rule is."""
