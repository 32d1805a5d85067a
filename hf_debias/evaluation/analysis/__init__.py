"""Aggregate metrics, comparisons and audits."""
