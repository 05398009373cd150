"""What happens inside a flow's process when it calls one of our tasks."""
