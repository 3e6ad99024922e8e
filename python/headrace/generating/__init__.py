"""`generate`: the parts that touch a model, its tokenizer or its tensors. The engine decides what each pass does."""
