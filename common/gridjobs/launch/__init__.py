"""The job-side shell that backends share. Each adds its own lines through a `script.Stage`."""
