"""Files -> parts, shared among processes -> pieces of tokens -> one store. `job.run` is the way in."""
