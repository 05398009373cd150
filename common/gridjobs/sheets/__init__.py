"""Sample sheets: a table whose rows are the elements of an array. Libraries load only for a file that needs them."""
