"""Chat templates: what one writes for a conversation, and which of that the model has to learn. All of it is text."""
