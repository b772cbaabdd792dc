"""From the command line of transformers' `run_clm.py` to the recipe that does the same."""
