"""Questions about CSV and Parquet files, answered with SQL.

Start with `env.py`. `database.py` runs the queries, and `shop.py` generates the built-in files and tasks.
"""
