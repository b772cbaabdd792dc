"""AdamW, Muon and users' own optimizers, and the learning-rate schedule."""
