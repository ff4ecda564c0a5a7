"""Runs side by side: tables, charts and the HTML report."""
