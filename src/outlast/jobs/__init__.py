"""Dataset jobs: a file of rows in, a line for each row out, whatever happens on the way."""
