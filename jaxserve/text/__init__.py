"""Text in and out: the tokenizer, chat templates, the detokeniser and stop strings."""
