"""`headrace serve`: the HTTP application, and the loop that takes its requests through the model."""
