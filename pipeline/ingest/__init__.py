"""Files to a token store: readers, tokenizers and the held-out split."""
