"""What every batch system needs. Each supplies a `scheduler.Scheduler`; docs/architecture.md says how."""
