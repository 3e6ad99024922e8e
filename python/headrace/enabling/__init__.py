"""Streaming for programs that know nothing of headrace."""
