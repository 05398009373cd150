"""What travels with a job: its code, its packages, a function and its values."""
