"""Finalize, verify and publish: the steps in order, their inputs and their reports."""
