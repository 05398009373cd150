"""What a user holds, and all that is decided above a backend: submitting once, polling, reading output."""
