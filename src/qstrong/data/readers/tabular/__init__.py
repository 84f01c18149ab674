"""Readers for CSV, TSV, Excel and Parquet tables."""
