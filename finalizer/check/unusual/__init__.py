"""Requests that a server passes on though no client means to send them."""
