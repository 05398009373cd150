"""What happens while a task runs. None of it is loaded when a DAG is parsed."""
