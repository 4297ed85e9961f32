"""Files: delimited text, Parquet and the model file."""
