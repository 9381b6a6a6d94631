"""Judgement: pure functions from evidence to results."""
