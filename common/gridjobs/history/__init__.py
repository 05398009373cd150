"""What past runs teach: which work is done already, and what a job needs."""
