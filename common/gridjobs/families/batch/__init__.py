"""What every batch system needs. Each supplies a `scheduler.Scheduler`; docs/reference/architecture.md says how."""
