"""Questions about CSV and Parquet files, answered with SQL."""
