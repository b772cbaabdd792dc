"""Training. `train.py` tells the whole story, `setup.py` builds a trainer, and `trainer.py` is the loop."""
