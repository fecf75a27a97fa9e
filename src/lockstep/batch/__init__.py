"""Resumable jobs over JSONL and CSV files."""
