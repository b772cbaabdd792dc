"""From a recipe to a stock transformers model, and how that is probed, counted, computed and loaded."""
